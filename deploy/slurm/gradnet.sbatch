#!/bin/bash
# One worker for each task, and the coordinator on the first node. See docs/deploy.md.
#
#   sbatch --ntasks 8 deploy/slurm/gradnet.sbatch --data wine.csv --label cultivar
#   sbatch --ntasks 8 deploy/slurm/gradnet.sbatch -- python train.py
#
#SBATCH --job-name=gradnet
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
# The run goes on when a node other than the first fails. Without the first, it is queued again.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the workers write a checkpoint and leave.
#SBATCH --signal=TERM@120

set -euo pipefail

new_token() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

# A job that is queued again keeps its id, and so resumes.
run_dir=${RUN_DIR:-$PWD/gradnet-$SLURM_JOB_ID}
mkdir -p "$run_dir"
# A node's name needn't resolve, and Slurm knows an address that does.
host=${COORDINATOR_HOST:-$(scontrol show node "$SLURMD_NODENAME" |
    sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}

# Other users of a node can read a process's flags but not its variables, so tokens go in those.
unset GRADNET_TOKEN_FILE GRADNET_MONITOR_TOKEN_FILE GRADNET_TLS_CA
GRADNET_TOKEN=$(new_token)
monitor_token=$(new_token)
export GRADNET_TOKEN
export GRADNET_CONNECT_TIMEOUT=${GRADNET_CONNECT_TIMEOUT:-1m} # Don't wait for ever on a firewall.
export GRADNET_START_PEERS=${GRADNET_START_PEERS:-$SLURM_NTASKS}

# On a free port, as another job may be on this node.
exec 3< <(GRADNET_MONITOR_TOKEN=$monitor_token exec gradnet coordinator \
    --listen 0.0.0.0:0 --tls-self-signed --state-dir "$run_dir/state")
coordinator=$!
trap 'kill "$coordinator" 2>/dev/null && wait "$coordinator" 2>/dev/null || true' EXIT
if ! { read -r _ _ url && read -r _ fingerprint; } <&3; then
    echo "gradnet.sbatch: the coordinator didn't start" >&2
    exit 2
fi

export GRADNET_COORDINATOR=https://$host:${url##*:} GRADNET_TLS_FINGERPRINT=$fingerprint
export no_proxy=$host,${no_proxy:-${NO_PROXY:-localhost}}
(
    umask 077
    printf 'export %s=%q\n' GRADNET_COORDINATOR "$GRADNET_COORDINATOR" no_proxy "$no_proxy" \
        GRADNET_TLS_FINGERPRINT "$fingerprint" GRADNET_TOKEN "$monitor_token" \
        >"$run_dir/monitor.env"
)
echo "to watch $GRADNET_COORDINATOR: (. ${run_dir@Q}/monitor.env; gradnet stats --watch)"

# Slurm kills what is left when this script ends, so survive SIGTERM until the workers have saved.
trap : TERM
# launch starts a crashed worker again, which Slurm doesn't. The flags keep a task that ends, or
# a node that fails, from taking the others along.
GRADNET_OUT=${GRADNET_OUT:-$run_dir/out} srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    gradnet launch -n 1 --coordinator "$GRADNET_COORDINATOR" "$@"
