//! The ratios, as a table, as JSON and as a chart.

use std::path::Path;

use serde::Serialize;
use serde_json::json;

use crate::Result;
use crate::clients::Sample;
use crate::rows::{Row, Side};

pub struct Measured {
    pub row: &'static Row,
    /// Tiderace first. Each has one sample for each round.
    pub sides: Vec<(Side, Vec<Sample>)>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    /// `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (&low, &high, count) = (values.first()?, values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), low, high })
    }

    pub fn show(self, decimals: usize) -> String {
        format!("{:.decimals$} ({:.decimals$} to {:.decimals$})", self.median, self.low, self.high)
    }
}

/// Tiderace against one other side, round by round.
#[derive(Serialize)]
struct Comparison {
    work: &'static str,
    #[serde(skip)]
    side: Side,
    against: &'static str,
    iops: [Spread; 2],
    ratio: Spread,
    /// Only where one short command runs at a time. Of long ones, nearly one in a hundred spans a pause.
    p99_us: Option<[Spread; 2]>,
}

fn compare(Measured { row, sides }: &Measured) -> impl Iterator<Item = Comparison> {
    sides[1..].iter().filter_map(|(side, theirs)| {
        let ours = &sides[0].1;
        let both = |figure: fn(&Sample) -> Option<f64>| {
            Some([Spread::of(ours.iter().filter_map(figure))?, Spread::of(theirs.iter().filter_map(figure))?])
        };
        let ratio = Spread::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours.iops / theirs.iops))?;
        let p99_us = both(|sample| sample.p99_us).filter(|_| row.depth == 1 && row.size <= 4096);
        let iops = both(|sample| Some(sample.iops))?;
        Some(Comparison { work: row.name, side: *side, against: side.name(), iops, ratio, p99_us })
    })
}

impl Comparison {
    fn our_rate(&self) -> String {
        let thousands = self.iops[0].median / 1000.0;
        if thousands < 10.0 { format!("{thousands:.2}k") } else { format!("{thousands:.0}k") }
    }

    fn outcome(&self) -> String {
        let ratio = self.ratio.show(if self.ratio.median < 5.0 { 2 } else { 1 });
        match self.p99_us {
            Some([ours, theirs]) => format!("{ratio}; p99 {:.0} µs against {:.0}", ours.median, theirs.median),
            None => ratio,
        }
    }
}

/// A line for each row that has one of `peers`, and a column for each of those that took part.
fn table(comparisons: &[Comparison], peers: &[Side]) -> String {
    let peers: Vec<_> = peers.iter().filter(|&&peer| comparisons.iter().any(|it| it.side == peer)).collect();
    if peers.is_empty() {
        return String::new();
    }
    let headings: String = peers.iter().map(|peer| format!(" Over {} |", peer.name())).collect();
    let mut table = format!("| Work | IOPS |{headings}\n|---|---|{}\n", "---|".repeat(peers.len()));
    for of_row in comparisons.chunk_by(|one, other| one.work == other.work) {
        let cell = |&&peer: &&Side| of_row.iter().find(|it| it.side == peer).map(Comparison::outcome);
        let cells: Vec<_> = peers.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells: Vec<_> = cells.into_iter().map(Option::unwrap_or_default).collect();
            table += &format!("| {} | {} | {} |\n", of_row[0].work, of_row[0].our_rate(), cells.join(" | "));
        }
    }
    table + "\n"
}

/// A bar for each median ratio to one peer, and a line for its range.
fn chart(comparisons: &[Comparison], peer: Side) -> String {
    const LEFT: f64 = 400.0;
    const WIDTH: f64 = 400.0;
    /// A longer bar is cut off here, or it would leave no room to tell the others apart.
    const HIGHEST: f64 = 2.0;
    let shown: Vec<_> = comparisons.iter().filter(|it| it.side == peer).collect();
    let against = peer.name();
    let (highest, height) = (shown.iter().map(|it| it.ratio.high).fold(1.0, f64::max), 20 * shown.len() + 50);
    let x = |ratio: f64| LEFT + WIDTH * ratio.min(HIGHEST) / highest.min(HIGHEST);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 850 {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='850' height='{height}' fill='white'/>\n\
         <text x='10' y='18' font-weight='bold'>Tiderace's rate over {against}: median and range</text>\n"
    );
    for (y, Comparison { work, ratio, .. }) in (30..).step_by(20).zip(shown) {
        let (colour, text_y, middle) = (if ratio.median >= 1.0 { "#2b6cb0" } else { "#a0aec0" }, y + 11, y + 7);
        let (bar, low, high) = (x(ratio.median) - LEFT, x(ratio.low), x(ratio.high));
        svg += &format!(
            "<text x='390' y='{text_y}' text-anchor='end'>{work}</text>\
             <rect x='{LEFT}' y='{y}' width='{bar:.0}' height='14' fill='{colour}'/>\
             <path d='M{low:.0} {middle}H{high:.0}' stroke='black'/><text x='{:.0}' y='{text_y}'>{:.2}</text>\n",
            high + 5.0,
            ratio.median,
        );
    }
    let (one, bottom) = (x(1.0), height - 18);
    svg + &format!(
        "<path d='M{one:.0} 26V{bottom}' stroke='#c53030'/><text x='{one:.0}' y='{}' text-anchor='middle'>1</text>\n</svg>\n",
        height - 5
    )
}

pub fn publish(measured: &[Measured], folder: &Path) -> Result<()> {
    let comparisons: Vec<_> = measured.iter().flat_map(compare).collect();
    let run = |it: &Measured| {
        let sides: Vec<_> = it.sides.iter().map(|(side, samples)| (side.name(), samples)).collect();
        json!({ "work": it.row.name, "sides": sides })
    };
    let runs: Vec<_> = measured.iter().map(run).collect();
    std::fs::write(
        folder.join("results.json"),
        format!("{:#}\n", json!({ "comparisons": comparisons, "runs": runs })),
    )?;
    let groups: [&[Side]; 4] =
        [&[Side::Spdk], &[Side::Tgt, Side::Limit], &[Side::Fio, Side::Uncrowded, Side::Unstalled], &[Side::Before]];
    let tables: String = groups.iter().map(|peers| table(&comparisons, peers)).collect();
    std::fs::write(folder.join("results.md"), &tables)?;
    let took_part = |peer: &Side| comparisons.iter().any(|it| it.side == *peer);
    let charted = groups.concat().into_iter().find(took_part).ok_or("nothing was compared")?;
    std::fs::write(folder.join("results.svg"), chart(&comparisons, charted))?;
    println!("{tables}results.md, results.json and results.svg are in {}", folder.display());
    Ok(())
}
