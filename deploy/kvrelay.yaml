# These are the service's settings. Any setting of `kvrelay serve` may go here, except keys: those go in secrets.env.

# Give a name on the Hugging Face hub, which each node downloads, or a folder that all nodes have at the same path.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# `kvrelay status --wait` waits for at least this many workers. Every node that joins adds its own.
prefill: 1
decode: 1

# This many nodes run a gateway, the head first.
gateways: 1
host: 0.0.0.0

# Each node makes these at start-up, from the cluster's own authority. To use another certificate, name its files.
tls_cert: ~/.kvrelay/tls/node.pem
tls_key: ~/.kvrelay/tls/node.key
