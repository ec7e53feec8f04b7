#!/usr/bin/env bash
# Sets up and starts one node of a cluster. The `ray up` files and the Dockerfile call it.
set -euo pipefail

usage() {
  cat >&2 <<'END'
node.sh install                     Install this checkout in ~/.kvrelay, and on a node with GPUs or RDMA, UCX too.
node.sh install-ucx                 Install a UCX that has InfiniBand and RoCE modules, from conda-forge.
node.sh head [prefill|decode]       Start Ray's head and the service. With a role, this node runs workers too.
node.sh join [prefill|decode]       Join the head at $RAY_HEAD_IP. A role gets a worker for each GPU, or $WORKERS.
node.sh join --prefill-on HOST...   The same, as prefill if this is one of those hosts and otherwise as decode.
node.sh serve                       Start the service on a head that is already running.
node.sh certify [NAME...]           Make this node's certificate, for its addresses, $TLS_NAMES and those names.
END
  exit 2
}

deploy=$(cd "$(dirname "$0")" && pwd)
base=$HOME/.kvrelay

fail() {
  echo "node.sh: $*" >&2
  exit 1
}

load_environment() {
  set +u
  # shellcheck source=deploy/environment.sh
  source "$deploy/environment.sh"
  set -u
}

# rsync copies secrets.env with the mode that it has in the checkout, so the folder above it is closed too.
keep_private() {
  mkdir -p "$base"
  chmod 700 "$base"
  [ ! -O "$deploy/secrets.env" ] || chmod 600 "$deploy/secrets.env"
}

install_kvrelay() {
  keep_private
  [ -x "$base/venv/bin/pip" ] || "$(find_python)" -m venv "$base/venv"
  rm -rf "$deploy/../build" # A stale build would reinstall modules that have since been deleted.
  "$base/venv/bin/pip" install --quiet --constraint "$deploy/../constraints.txt" "$deploy/.."
  local line="source '$deploy/environment.sh'"
  grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
  if [ -d /dev/infiniband ] || [ "$(gpu_count)" -gt 0 ]; then
    # This runs as a separate process, so that after a failure the wheel's UCX still serves over TCP.
    "$deploy/node.sh" install-ucx || echo "node.sh: going on without RDMA" >&2
  fi
}

find_python() {
  for name in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$name" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  fail "this node needs Python 3.11 or newer with its venv module (python3-venv); PYTHON names a particular one"
}

install_ucx() {
  if [ ! -e "$base/ucx-lib/libucp.so.0" ]; then
    local conda
    conda=$(type -P micromamba mamba conda | head -n 1 || true)
    [ -n "$conda" ] || fail "installing UCX needs micromamba, mamba or conda on the PATH"
    rm -rf "$base/ucx" "$base/ucx-lib"
    "$conda" create --quiet --yes --prefix "$base/ucx" --override-channels --channel conda-forge 'ucx>=1.20,<1.23'
    # UCX alone goes on the library path. The rest of that folder would shadow the system's libraries.
    mkdir "$base/ucx-lib"
    ln -s "$base"/ucx/lib/libuc[mpst]*.so* "$base/ucx/lib/ucx" "$base/ucx-lib"
  fi
  echo "UCX is installed. It is used wherever $deploy/environment.sh has been sourced."
}

gpu_count() {
  { nvidia-smi --list-gpus 2>/dev/null || true; } | grep -c '^GPU' || true
}

certify() {
  [ -f "$deploy/authority/ca.key" ] || fail "$deploy/authority is missing; copy that folder from the head"
  # Clients may know a gateway by the name under which `ray up` was given its host.
  local names
  IFS=', ' read -ra names <<<"${TLS_NAMES:-} $(cat "$deploy/hosts.txt" 2>/dev/null || true)"
  python "$deploy/certificates.py" node "$deploy/authority" "$base/tls" "${names[@]}" "$@"
  load_environment
}

# This prints the hosts that `ray up` was given, and then its own arguments. On a cloud it prints nothing.
listed_hosts() {
  [ -e ~/ray_bootstrap_config.yaml ] || return 0
  python -c 'import sys, yaml
provider = (yaml.safe_load(sys.stdin) or {}).get("provider", {})
if "head_ip" in provider:
    print(provider["head_ip"], *provider.get("worker_ips", []), *sys.argv[1:])' "$@" <~/ray_bootstrap_config.yaml
}

# This installs the firewall rules. Without a list of hosts, a cloud's network or a Kubernetes policy does that job.
close_ports() {
  [ -s "$deploy/hosts.txt" ] && [ "${FIREWALL:-}" != external ] || return 0
  local hosts rules as_root=()
  read -ra hosts <"$deploy/hosts.txt"
  rules=$(python "$deploy/firewall.py" "$config" "${hosts[@]}")
  [ "$(id -u)" = 0 ] || as_root=(sudo --non-interactive)
  PATH=$PATH:/usr/sbin "${as_root[@]}" nft --file - <<<"$rules" ||
    fail "closing the workers' ports to other hosts needs nft, as root or through sudo with no password." \
      "If another firewall closes them, put FIREWALL=external in deploy/secrets.env"
}

make_ray_folder() {
  (umask 077 && mkdir -p "$kvrelay_ray_folder")
  load_environment
  [ -n "${RAY_TMPDIR:-}" ] || fail "$kvrelay_ray_folder belongs to another user; remove it"
  [ "$RAY_TMPDIR" != /tmp ] || return 0
  # `ray monitor` looks for the logs at this path alone. If another user's Ray owns it, only that command breaks.
  (umask 0 && mkdir -p /tmp/ray && ln -sfn "$RAY_TMPDIR/ray/session_latest" /tmp/ray/session_latest) || true
}

start_ray() {
  local role=$1 resources='{}' gpus
  shift
  if [ -n "$role" ]; then
    [[ $role == prefill || $role == decode ]] || fail "the role should be prefill or decode, not $role"
    gpus=$(gpu_count)
    resources="{\"kvrelay_$role\": ${WORKERS:-$((gpus > 0 ? gpus : 1))}}"
  fi
  # Ray asks the clouds' metadata addresses where it is running, unless this file exists.
  [ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml
  ulimit -n "$(ulimit -Hn)" 2>/dev/null || true
  keep_private
  ray stop
  certify
  make_ray_folder
  close_ports
  # `ray down` stops only the head of a list of hosts. The other hosts stop after this long without it.
  export RAY_gcs_rpc_server_reconnect_timeout_s=${RAY_gcs_rpc_server_reconnect_timeout_s:-15}
  # Autoscaler v2 counts the head of such a list as a worker, and leaves one host out.
  export RAY_enable_autoscaler_v2=0
  # The object store is small, because no request or KV cache goes through it.
  setsid --wait bash -c "$(declare -f run_ray); run_ray \"\$@\"" run_ray \
    --resources="$resources" --object-store-memory=$((100 << 20)) "$@"
}

# This runs in its own session. A raylet that loses its head exits and leaves its agents running, so this ends them.
run_ray() {
  ray start "$@" || return
  local raylet
  { raylet=$(pgrep --session 0 --exact raylet) && tail --pid="$raylet" --follow /dev/null &&
    sleep 2 && pkill --signal KILL --session 0; } </dev/null >/dev/null 2>&1 &
}

role_here() {
  local own addresses
  own=" $(hostname -I) "
  for host in "$@"; do
    addresses=$(getent ahosts "$host" | cut -d ' ' -f 1) || fail "cannot find the address of $host"
    for address in $addresses; do
      if [[ $own == *" $address "* || $address == 127.* ]]; then
        echo prefill
        return
      fi
    done
  done
  echo decode
}

new_key() {
  od -An -N24 -tx1 /dev/urandom | tr -d ' \n'
}

# keys.env holds only generated keys that are in use. One that the operator has replaced is dropped, and cannot return.
choose_keys() {
  local name line kept=''
  for name in API_KEYS OPERATOR_KEYS; do
    if [ -z "${!name:-}" ]; then
      line=$(grep -s -m 1 "^$name=" "$base/keys.env") || line=$name=$(new_key)
      declare -g "$line"
      kept+=$line$'\n'
    fi
  done
  (umask 077 && printf %s "$kept" >"$base/keys.env")
}

serve() {
  keep_private
  choose_keys
  KVRELAY_API_KEY=$API_KEYS KVRELAY_OPERATOR_KEY=$OPERATOR_KEYS \
    kvrelay serve --config "$config" --ray-address auto --by-role --detach
}

load_environment
config=${KVRELAY_CONFIG:-$deploy/kvrelay.yaml}
case "${1:-} ${2:-}" in
  "install ") install_kvrelay ;;
  "install-ucx ") install_ucx ;;
  "serve ") serve ;;
  certify\ *) certify "${@:2}" ;;
  head\ *)
    # Use the address at which the launcher reached this node. Ray would pick the one that faces the internet.
    read -r _ _ address _ <<<"${SSH_CONNECTION:-}"
    # The head's autoscaler copies the authority and hosts.txt to the other nodes, with the rest of this folder.
    python "$deploy/certificates.py" authority "$deploy/authority"
    listed_hosts ${address:+"$address"} >"$deploy/hosts.txt"
    start_ray "${2:-}" --head --port=6379 --include-dashboard=false --autoscaling-config="$HOME/ray_bootstrap_config.yaml" \
      ${address:+"--node-ip-address=$address"}
    serve
    ;;
  "join --prefill-on")
    role=$(role_here "${@:3}")
    start_ray "$role" --address="$RAY_HEAD_IP:6379"
    ;;
  join\ *) start_ray "${2:-}" --address="$RAY_HEAD_IP:6379" ;;
  *) usage ;;
esac
