# shellcheck shell=bash
# A Slurm cluster of one node, for tests. Source it after common.sh, then call install_slurm, enter_private_network
# and start_slurm.

as_root() { if ((EUID == 0)); then "$@"; else sudo --preserve-env "$@"; fi; }

# Debian starts a new package's daemon unless policy-rc.d forbids it, and enables it for the next boot.
install_slurm() (
  local daemon new_daemons=() policy=/usr/sbin/policy-rc.d
  for daemon in munge slurmctld slurmd; do [[ -e /etc/init.d/$daemon ]] || new_daemons+=("$daemon"); done
  if ((${#new_daemons[@]})) && [[ ! -e $policy ]]; then
    trap 'as_root rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
  fi
  install_packages iproute2 munge slurmctld slurmd slurm-client
  for daemon in "${new_daemons[@]}"; do as_root update-rc.d "$daemon" disable 2>/dev/null; done
)

# Runs the calling script again, as root, with a loopback device of its own and no other. It is the first of a new
# set of processes, so the kernel ends all that it started when it ends, however that happens, and it is
# killed after 15 minutes, so that a daemon that does not answer cannot hang CI.
# Call it with the script's path from the repository's root, and its arguments.
enter_private_network() {
  if (($$ != 1)) || [[ -z ${MOECHECK_PRIVATE_NETWORK:-} ]]; then
    export MOECHECK_PRIVATE_NETWORK=1
    as_root timeout --verbose --foreground --signal KILL 15m unshare --net --uts --pid --mount-proc --kill-child "$@"
    exit
  fi
  trap 'exit 1' INT TERM
  hostname localhost
  ip link set lo up
  ip address add 127.0.0.2/8 dev lo # or Slurm cannot resolve localhost
}

# start_slurm FOLDER CPUS. It claims so many CPUs, whatever there are, and as many GPUs, which are empty files.
start_slurm() {
  local state=$1/slurm gpu tries
  mkdir -p "$state"
  export SLURM_CONF=$state/slurm.conf
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$2 Gres=gpu:$2
PartitionName=test Nodes=localhost Default=YES State=UP
END
  for ((gpu = 0; gpu < $2; ++gpu)); do
    touch "$state/gpu$gpu"
    echo "Name=gpu File=$state/gpu$gpu"
  done >"$state/gres.conf"
  mungekey --create --keyfile "$state/munge.key"
  # --force, as munged distrusts every folder under /tmp.
  munged --force --key-file "$state/munge.key" --socket "$state/munge.socket" --pid-file "$state/munged.pid" \
    --log-file "$state/munged.log" --seed-file "$state/munged.seed" 2>>"$state/munged.err"
  (slurmctld -D >"$state/slurmctld.log" 2>&1 &)
  (slurmd -D -N localhost >"$state/slurmd.log" 2>&1 &)
  for ((tries = 0; tries < 120; ++tries)); do
    [[ $(sinfo --noheader --format %t 2>/dev/null) != idle ]] || return 0
    sleep 0.5
  done
  tail "$state"/*.log >&2
  echo "Slurm did not start." >&2
  return 1
}
