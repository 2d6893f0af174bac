# What tools/test_fleet.sh runs a fleet with, beside Debian's HAProxy. It installs them.
name: rondo-fleet
channels:
  - conda-forge
dependencies:
  - valkey-server=9.1
