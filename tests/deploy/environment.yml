# The programs that tools/test_deploy.sh tries the deployment files on. It installs them.
name: rondo-deploy
channels:
  - conda-forge
dependencies:
  - docker-compose=5.5
  - etcd=3.4
  - grpcurl=1.9
  - kubernetes-helm=4.2
  - kubernetes-server=1.34
  - pytest=9.1
  - python=3.11
  - pyyaml=6.0
  - valkey-server=9.1
