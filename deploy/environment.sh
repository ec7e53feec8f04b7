# shellcheck shell=bash
# Sets the variables that kvrelay and Ray need on a node. `node.sh install` makes ~/.bashrc source this file.

case ":$PATH:" in
  *":$HOME/.kvrelay/venv/bin:"*) ;;
  *) export PATH="$HOME/.kvrelay/venv/bin:$PATH" ;;
esac

if [ -d "$HOME/.kvrelay/ucx-lib" ]; then
  export RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true
  export LD_LIBRARY_PATH="$HOME/.kvrelay/ucx-lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi

# With statistics off, Ray may still report that they are off. Nothing listens on port 0.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0

# Ray's calls between nodes ignore proxies. Its metrics and reports to loopback use them unless no_proxy says not to.
no_proxy=${no_proxy:-${NO_PROXY:-}}
case "$no_proxy" in
  \* | *127.0.0.1,::1,localhost) export no_proxy ;;
  *) export no_proxy="${no_proxy:+$no_proxy,}127.0.0.1,::1,localhost" ;;
esac

# The settings below are defaults. A value that is already set, by the operator or by KubeRay, is kept.

# Ray declares a vanished host dead after about 9 s rather than 64, and can then start its workers elsewhere.
export RAY_health_check_initial_delay_ms=${RAY_health_check_initial_delay_ms:-1000}
export RAY_health_check_period_ms=${RAY_health_check_period_ms:-1000}
export RAY_health_check_timeout_ms=${RAY_health_check_timeout_ms:-2000}
export RAY_health_check_failure_threshold=${RAY_health_check_failure_threshold:-3}
export AUTOSCALER_HEARTBEAT_TIMEOUT_S=${AUTOSCALER_HEARTBEAT_TIMEOUT_S:-10}

# At Ray's default of 15, a worker gets a thirtieth of a core that another process also wants.
export RAY_worker_niceness=${RAY_worker_niceness:-0}

# Ray makes its log and socket folders readable by every user, so node.sh puts them inside a private folder.
# It is not under TMPDIR, which may be too long for a socket's path.
kvrelay_ray_folder=/tmp/kvrelay-$(id -un 2>/dev/null || true)
if [ -O "$kvrelay_ray_folder" ] && [ ! -L "$kvrelay_ray_folder" ]; then
  export RAY_TMPDIR=${RAY_TMPDIR:-$kvrelay_ray_folder}
fi

# Once the node has its certificate, Ray uses mutual TLS, and commands typed here trust the cluster's authority.
if [ -f "$HOME/.kvrelay/tls/node.pem" ]; then
  export RAY_USE_TLS=1 RAY_TLS_CA_CERT="$HOME/.kvrelay/tls/ca.pem"
  export RAY_TLS_SERVER_CERT="$HOME/.kvrelay/tls/node.pem" RAY_TLS_SERVER_KEY="$HOME/.kvrelay/tls/node.key"
  export KVRELAY_TLS_CA=${KVRELAY_TLS_CA-$RAY_TLS_CA_CERT}
fi

# Read the operator's own variables, without the byte order mark and carriage returns that Windows editors add.
kvrelay_secrets=$(sed '1s/^\xEF\xBB\xBF//; s/\r$//' "$(dirname "${BASH_SOURCE[0]}")/secrets.env" 2>/dev/null || true)
set -a
eval "$kvrelay_secrets"
set +a
# The file's keys are not exported. Otherwise a shell that was opened earlier would bring back revoked keys.
if grep -qE '^\s*(export\s+)?API_KEYS=' <<<"$kvrelay_secrets"; then export -n API_KEYS; fi
if grep -qE '^\s*(export\s+)?OPERATOR_KEYS=' <<<"$kvrelay_secrets"; then export -n OPERATOR_KEYS; fi

# Commands typed on the head may operate the service, with the operator's key or else the one that the head made.
kvrelay_keys=${OPERATOR_KEYS:-$(sed -n 's/^OPERATOR_KEYS=//p' "$HOME/.kvrelay/keys.env" 2>/dev/null || true)}
if [ -n "$kvrelay_keys" ]; then export KVRELAY_API_KEY="${KVRELAY_API_KEY:-${kvrelay_keys%%,*}}"; fi
unset kvrelay_secrets kvrelay_keys
