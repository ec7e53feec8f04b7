# A cluster on EC2. From the checkout's root, with boto3 installed: ray up deploy/aws.yaml
# This file has been checked against Ray's and EC2's schemas, and has never been run.
cluster_name: kvrelay
max_workers: 16

# Ray makes a security group that admits the cluster's own nodes, and SSH from anywhere.
provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # Traffic between zones is slower, and is charged for.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: m7i.xlarge
      # Any image of Ubuntu 24.04 with an NVIDIA driver of version 580 or newer.
      # The head's role may not read SSM, so this must be the id itself. This prints a region's latest:
      #   aws ssm get-parameter --region us-east-1 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: ami-your-image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  # kvrelay_prefill and kvrelay_decode count the workers on each node: one for each GPU.
  prefill:
    min_workers: 1
    max_workers: 1
    resources: {kvrelay_prefill: 1}
    node_config: {<<: *machine, InstanceType: g6e.4xlarge}
  decode:
    min_workers: 1
    max_workers: 1
    resources: {kvrelay_decode: 1}
    node_config: {<<: *machine, InstanceType: g6e.2xlarge}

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
  - ~/.kvrelay/venv/bin/pip install --quiet boto3
head_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh head
# Ray passes each node its type's resources, which give it its role.
worker_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh join
