# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# Writes the report. It leaves out --remote and the environment, either of which may hold a secret.

all_steps() {
  local protocol check
  echo prepare
  for protocol in "${all_protocols[@]}"; do
    for check in "${all_checks[@]}"; do echo "$protocol.$check"; done
  done
  printf '%s\n' kernels cleanup
}

was_asked_for() { [[ $1 != *.* ]] || { is_among "${1%.*}" "${protocols[@]}" && is_among "${1#*.}" "${checks[@]}"; }; }

outcome() {
  local each passed=0 measured=0 failed=0 missed=0 unasked=0 word=PASSED
  for each in $(all_steps); do
    case ${verdicts[$each]:-} in
      passed) ((++passed)) ;;
      measured) ((++measured)) ;;
      FAILED) ((++failed)) ;;
      *) if was_asked_for "$each"; then ((++missed)); else ((++unasked)); fi ;;
    esac
  done
  ((failed + missed == 0)) || word=FAILED
  echo "$word: $passed passed, $measured measured, $failed failed, $((missed + unasked)) not run"
}

result_row() {
  local detail=${details[$1]:-}
  if [[ -z ${verdicts[$1]:-} ]]; then
    detail="it was not selected"
    [[ $1 != *.link || -n $flap ]] || detail="it needs --flap"
    if was_asked_for "$1"; then detail="the run ended before it"; fi
  fi
  echo "| $1 | ${verdicts[$1]:-not run} | ${durations[$1]:-} | ${detail//|/\\|} |"
}

# quote TITLE COMMAND...: leaves the section out if the run did not get that far.
quote() {
  local text
  text=$("${@:2}" 2>/dev/null)
  [[ -z $text ]] || printf '%s\n' '' "## $1" '' '```text' "$text" '```'
}

status_extract() {
  jq -r '{listeners, devices, cores: (.cores | map({cpu, pool, longest_turn_us})), closed_connections, quarantined_buffers,
    volumes: (.volumes | map({kind, bytes, block_size, direct, polled}))} | to_entries[] | "\(.key): \(.value | tojson)"' "$1"
}

write_report() {
  local each
  cat <<TEXT
# Tiderace qualification

**$(outcome)**

The run ended on $(date -u '+%F at %T UTC') after $SECONDS s. Its settings were \`--size $((size >> 20))M --queues $queues
--cycles $cycles --seconds $seconds --outage $outage${cpus:+ --cores $cpus}${flap:+ --flap $flap}${given_disk:+ --disk $given_disk}\`.

## Checks

| Check | Result | Seconds | Detail |
|---|---|---|---|
TEXT
  for each in $(all_steps); do result_row "$each"; done
  if [[ -s $logs/speed.txt ]]; then
    printf '\n## Speed\n\nThese figures are from a RAM volume, and are not judged.\n\n'
    printf '| Protocol | Job | Queues | IOPS | MiB/s | Mean, µs | p99.9, µs |\n|---|---|---|---|---|---|---|\n'
    cat "$logs/speed.txt"
  fi
  quote "The host" cat "$logs/host.txt"
  quote "The target's machine" cat "$logs/target.txt"
  for each in "${protocols[@]}"; do
    quote "tiderace doctor, over $each" cat "$logs/$each.doctor.txt"
    # The other checks' are in the logs.
    quote "tiderace status, after $each.${checks[-1]}" status_extract "$logs/$each.${checks[-1]}.status.json"
  done
}
