#!/bin/bash
# One site: torchrun on each node, and all ranks together one peer of a run whose coordinator is
# elsewhere. The arguments are a script and its flags. See docs/deploy.md.
#
#   read -rs GRADNET_COORDINATOR && export GRADNET_COORDINATOR    # paste the invitation
#   sbatch --nodes 2 deploy/slurm/site.sbatch examples/pytorch/site_training.py --fsdp
#
#SBATCH --job-name=gradnet-site
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=1:00:00
# A site needs all its nodes. If one fails, the job is queued again.
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# Other users of a node can read a process's flags but not its variables, so the invitation or
# token stays in those.
if [[ -z ${GRADNET_COORDINATOR:-} ]]; then
    echo "site.sbatch: export GRADNET_COORDINATOR, with the run's invitation or URL" >&2
    exit 2
fi
if (($# == 0)); then
    echo "site.sbatch: name the script to run, such as examples/pytorch/site_training.py" >&2
    exit 2
fi

# A job that is queued again keeps its id, so a site that comes back is known as the same peer.
export GRADNET_NAME=${GRADNET_NAME:-$SLURM_CLUSTER_NAME-$SLURM_JOB_ID}
export GRADNET_CONNECT_TIMEOUT=${GRADNET_CONNECT_TIMEOUT:-1m} # Don't wait for ever on a firewall.
# A new store for each restart. In torchrun's own, ranks can find the addresses of dead ranks.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

if ((SLURM_JOB_NUM_NODES == 1)); then
    rendezvous=(--standalone)
else
    # On this node, which is the first. The port differs by job, as another may be here too.
    endpoint=$(hostname):${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
    rendezvous=(--nnodes="$SLURM_JOB_NUM_NODES" --rdzv-backend=c10d --rdzv-endpoint="$endpoint"
        --rdzv-id="$SLURM_JOB_ID")
fi

# Once one node's torchrun has given up, the others would wait for it in vain.
exec srun --export=ALL --kill-on-bad-exit=1 --ntasks-per-node=1 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    torchrun "${rendezvous[@]}" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --max-restarts="${MAX_RESTARTS:-10}" "$@"
