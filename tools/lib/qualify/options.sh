# shellcheck shell=bash
# shellcheck disable=SC2034 # the other files read the variables
# The command line of tools/qualify.

all_protocols=(nvme+rdma iser srp)
all_checks=(doctor ram file kill stop drop reset link churn burst speed)

remote='' address='' tiderace=tiderace parent=/var/tmp given_disk='' erase='' flap='' size=1G cpus=''
queues=$(nproc) cycles=20 seconds=10 outage=15 deadline=900 out=qualify-$(date +%Y%m%d-%H%M%S)
((queues <= 16)) || queues=16
protocols=() checks=()

# is_among WORD WORD...
is_among() { [[ " ${*:2} " == *" $1 "* ]]; }

read_option() {
  # Such a path needs no quoting in the target's config.
  local path='/[^"\\[:cntrl:]]*'
  case $1 in
    --remote) remote=$2 ;;
    --address) expect "$@" '[0-9]+(\.[0-9]+){3}' "an IPv4 address" && address=$2 ;;
    --program) tiderace=$2 ;;
    --protocol)
      expect "$@" 'nvme\+rdma|iser|srp' "nvme+rdma, iser or srp"
      is_among "$2" "${protocols[@]}" || protocols+=("$2")
      ;;
    --check)
      expect "$@" "$(IFS='|' && echo "${all_checks[*]}")" "one of ${all_checks[*]}"
      is_among "$2" "${checks[@]}" || checks+=("$2")
      ;;
    --folder) expect "$@" "$path" "an absolute path without quotes or backslashes" && parent=${2%/} ;;
    --disk) expect "$@" "$path" "an absolute path without quotes or backslashes" && given_disk=$2 ;;
    --flap) expect "$@" '[[:alnum:]][[:alnum:]_.-]*' "the name of a network interface" && flap=$2 ;;
    --size) expect "$@" '[1-9][0-9]{0,5}[MG]' "a size such as 64M or 4G" && size=$2 ;;
    --cores) expect "$@" '[0-9]+([,-][0-9]+)*' "CPUs such as 2-5,8" && cpus=$2 ;;
    --queues | --cycles | --seconds | --outage | --deadline)
      expect "$@" '[1-9][0-9]{0,4}' "a whole number from 1"
      printf -v "${1#--}" %s "$2"
      ;;
    --out) out=$2 ;;
    *) die "there is no option $1; see --help" ;;
  esac
}

read_options() {
  while (($#)); do
    case $1 in
      --help | -h) exec sed -n '2,/^set /s/^# \?//p' "$0" ;;
      --erase) erase=1 && shift ;;
      --*=*) die "write a space in place of the = in $1" ;;
      *)
        [[ $# -gt 1 && $2 != --* ]] || die "$1 is no option, or needs a value; see --help"
        read_option "$1" "$2"
        shift 2
        ;;
    esac
  done
  [[ -n $remote ]] || die "say how to reach the target's machine, as in --remote 'ssh root@box'; see --help"
  [[ -n $address ]] || die "give the address of the target's card, as in --address 192.0.2.1"
  [[ -z $given_disk || -n $erase ]] || die "the checks destroy all data on $given_disk; add --erase if they may"
  [[ -n $given_disk || -z $erase ]] || die "--erase confirms --disk; name the disk, or leave --erase out"
  size=$(numfmt --from=iec "$size")
  ((size >= 16 << 20)) || die "--size must be at least 16M"
  ((queues <= size >> 20)) || die "each queue needs 1M of the volume; raise --size, or lower --queues"
  ((outage <= 60)) || die "--outage must be at most 60, or the host would give up on the target"
  ((${#protocols[@]})) || protocols=("${all_protocols[@]}")
  if ((${#checks[@]} == 0)); then
    for check in "${all_checks[@]}"; do [[ $check == link && -z $flap ]] || checks+=("$check"); done
  fi
  if is_among link "${checks[@]}" && [[ -z $flap ]]; then die "the link check needs --flap INTERFACE"; fi
}
