# shellcheck shell=bash
# Checks options and waits for conditions. Source packages.sh first.

# expect OPTION VALUE PATTERN WHAT
expect() { [[ $2 =~ ^($3)$ ]] || die "$1 takes $4, not '$2'"; }

# await WHAT COMMAND...
await() {
  local deadline=$((SECONDS + 120))
  until "${@:2}"; do
    ((SECONDS < deadline)) || die "gave up waiting for $1"
    sleep 0.2
  done
}
