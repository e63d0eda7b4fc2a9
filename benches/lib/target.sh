# shellcheck shell=bash
# shellcheck disable=SC2154 # the benchmark sets $repo
# Builds the program, unless TIDERACE names one, and runs it on served.toml in the working directory.

# shellcheck source=tools/lib/packages.sh
source "$repo/tools/lib/packages.sh"
# shellcheck source=tools/lib/toolchain.sh
source "$repo/tools/lib/toolchain.sh"
if [[ -n ${TIDERACE:-} ]]; then tiderace=$(realpath -e "$TIDERACE"); else need_build_tools && build_release "$repo"; fi

start() {
  local deadline=$((SECONDS + 120))
  rm -f log
  "$tiderace" serve --config served.toml --socket socket --state-dir state &>log &
  server=$! started=$!
  until grep -qs '^ready' log; do
    ((SECONDS < deadline)) || die "the target did not start: $(<log)"
    sleep 0.01
  done
}

# After an upgrade the target is no child of this shell, and may stay a zombie for a while.
await_end() { while grep -qs '^State:.[^Z]' "/proc/$1/status"; do sleep 0.02; done; }

stop() {
  kill "$server"
  if [[ $server == "$started" ]]; then wait "$server"; else await_end "$server"; fi
  server=
}

# milliseconds COMMAND...
milliseconds() {
  local began=${EPOCHREALTIME/[.,]/}
  "$tiderace" "$@" --socket socket >/dev/null
  echo $(((${EPOCHREALTIME/[.,]/} - began) / 1000))
}

median() { sort -n | awk '{all[NR] = $1} END {print all[int((NR + 1) / 2)]}'; }
