# The references that tools/test_models.sh compares the server with. It installs them.
name: rondo-torch
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.13=cpu_generic*
