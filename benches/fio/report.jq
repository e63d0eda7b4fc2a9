# Medians and ratios from the runs of tools/fio, and their losses against a baseline.

def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
def hundredths: . * 100 | round / 100;
def row: [.protocol, .job, .cores];

def summary:
  group_by(row) | map(
    map(select(.target == "tiderace")) as $ours
    | group_by(.target)[]
    | ([$ours, .] | transpose | map(.[0].iops / .[1].iops)) as $ratios
    | (.[0] | {protocol, job, cores, target})
      + {iops: map(.iops) | median | round, p999_us: map(.p999_us) | median | round}
      + if .[0].target == "tiderace" then {} else
          {ratio: $ratios | {median: median, low: min, high: max} | map_values(hundredths)}
        end);

def table:
  "| Protocol | Job | Cores | Target | IOPS | p99.9, µs | Tiderace's ratio |", "|---|---|---|---|---|---|---|",
  (.[] | "| \(.protocol) | \(.job) | \(.cores) | \(.target) | \(.iops) | \(.p999_us) | \(
    .ratio | if . then "\(.median) (\(.low) to \(.high))" else "" end) |");

def losses($baseline; $percent):
  [.[] | select(.target == "tiderace") | . as $now
    | $baseline[] | select(.target == "tiderace" and row == ($now | row)) | . + {now: $now.iops}]
  | if length == 0 then "the baseline has none of these rows; make it with the same protocols, jobs and cores"
    else .[] | select(.now * 100 < .iops * (100 - $percent))
      | "\(.protocol) \(.job) on \(.cores) cores fell by over \($percent)%, from \(.iops) to \(.now) IOPS"
    end;
