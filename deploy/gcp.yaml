# A cluster on Compute Engine. From the checkout's root, with google-api-python-client installed:
#   ray up deploy/gcp.yaml
# This file has been checked against Ray's and Compute Engine's schemas, and has never been run.
cluster_name: kvrelay
max_workers: 16

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      machineType: n2-standard-4
      scheduling: {onHostMaintenance: TERMINATE}  # A machine with a GPU cannot migrate.
      # The default network admits every machine of the project to every port. docs/deployment.md makes this one.
      networkInterfaces:
        - subnetwork: regions/us-central1/subnetworks/kvrelay
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 200
            # Any image of Ubuntu 24.04 with an NVIDIA driver of version 580 or newer.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  # kvrelay_prefill and kvrelay_decode count the workers on each node: one for each GPU.
  prefill:
    min_workers: 1
    max_workers: 1
    resources: {kvrelay_prefill: 1}
    node_config: {<<: *machine, machineType: g2-standard-16}
  decode:
    min_workers: 1
    max_workers: 1
    resources: {kvrelay_decode: 1}
    node_config: {<<: *machine, machineType: g2-standard-8}

# Nothing below needs editing.
file_mounts:
  ~/.kvrelay/source/kvrelay: kvrelay
  ~/.kvrelay/source/deploy: deploy
  ~/.kvrelay/source/pyproject.toml: pyproject.toml
  ~/.kvrelay/source/setup.py: setup.py
  ~/.kvrelay/source/constraints.txt: constraints.txt
  ~/.kvrelay/source/README.md: README.md
rsync_exclude: ["__pycache__", "*.so"]
initialization_commands:
  # A new machine may still be running its own updates, which hold apt's locks.
  - for try in $(seq 30); do sudo apt-get update && break; sleep 10; done
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes g++ python3-dev python3-venv
setup_commands:
  - ~/.kvrelay/source/deploy/node.sh install
head_setup_commands:
  - ~/.kvrelay/venv/bin/pip install --quiet google-api-python-client
head_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh head
# Ray passes each node its type's resources, which give it its role.
worker_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh join
