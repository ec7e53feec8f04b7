# A cluster on hosts that you already have. From the checkout's root: ray up deploy/on-premises.yaml
cluster_name: kvrelay

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # The head gets a copy of this key to reach the other hosts, so make a key for this cluster alone.
  ssh_private_key: ~/.ssh/kvrelay

# Name the prefill hosts here. The other hosts run decode workers.
worker_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh join --prefill-on 192.0.2.11

# Add `prefill` or `decode` to run workers on the head too.
head_start_ray_commands:
  - ~/.kvrelay/source/deploy/node.sh head

# Nothing below needs editing.
file_mounts:
  ~/.kvrelay/source/kvrelay: kvrelay
  ~/.kvrelay/source/deploy: deploy
  ~/.kvrelay/source/pyproject.toml: pyproject.toml
  ~/.kvrelay/source/setup.py: setup.py
  ~/.kvrelay/source/constraints.txt: constraints.txt
  ~/.kvrelay/source/README.md: README.md
rsync_exclude: ["__pycache__", "*.so"]
setup_commands:
  - ~/.kvrelay/source/deploy/node.sh install
