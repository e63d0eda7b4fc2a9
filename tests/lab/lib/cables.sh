# shellcheck shell=bash
# shellcheck disable=SC2154 # paths.sh sets the addresses
# Cables that can be pulled, inside one guest. The host gets its own link hN and RDMA device for path N, and tc carries
# packets between that and the target's dN.
#
# Nothing simpler flaps a link under Soft-RoCE. Within one device, packets flow even without a carrier. And where the
# kernel refuses a packet, as it does on a link that is set down or a veth without its peer, the management QP goes
# into error and the device never connects again.

# carry FROM ingress|egress TO
carry() {
  tc actions replace action mirred "$2" redirect dev "$3" index "$(<"/sys/class/net/$1/ifindex")"
}

# cable_end LINK ADDRESS OTHER_LINK OTHER_ADDRESS: both addresses are local, so the routes have to insist on the cable.
cable_end() {
  ip link set "$1" arp on
  echo 1 >"/proc/sys/net/ipv4/conf/$1/accept_local"
  ip rule add pref 1 iif "$1" to "$2" lookup local
  ip route add "$4" dev "$1" src "$2" table 100
  ip neigh replace "$4" dev "$1" lladdr "$(<"/sys/class/net/$3/address")" nud permanent
  tc qdisc add dev "$1" clsact
  tc filter add dev "$1" egress matchall action mirred ingress redirect dev "$3" index "$(<"/sys/class/net/$1/ifindex")"
}

lay_cable() {
  local target=${addresses[$1]} host=${addresses[$1]%.*}.2
  if [[ ! -e /sys/class/net/nowhere ]]; then
    modprobe -a sch_ingress cls_matchall act_mirred
    ip link add nowhere up type dummy
    ip rule add pref 2 lookup 100
    ip rule add pref 3 lookup local
    ip rule del pref 0
  fi
  add_link "$1"
  ip link add "h$1" up type dummy
  ip addr add "$host/32" dev "h$1"
  cable_end "d$1" "$target" "h$1" "$host"
  cable_end "h$1" "$host" "d$1" "$target"
  new_rdma_device "host$1" "h$1"
}

pull_cable() {
  carry "d$1" egress nowhere
  carry "h$1" egress nowhere
  ip link set "d$1" carrier off
}

insert_cable() {
  ip link set "d$1" carrier on
  carry "d$1" ingress "h$1"
  carry "h$1" ingress "d$1"
}
