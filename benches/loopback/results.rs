//! The ratios, as a table, as JSON and as a chart.

use std::path::Path;

use serde::Serialize;
use serde_json::json;

use crate::Result;
use crate::clients::Sample;
use crate::rows::Row;

pub struct Measured {
    pub row: &'static Row,
    /// Tiderace first. Each has one sample for each round.
    pub sides: Vec<(&'static str, Vec<Sample>)>,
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
    against: &'static str,
    iops: [Spread; 2],
    ratio: Spread,
    /// Only where one command runs at a time.
    p99_us: Option<[Spread; 2]>,
}

fn compare(Measured { row, sides }: &Measured) -> impl Iterator<Item = Comparison> {
    sides[1..].iter().filter_map(|(against, theirs)| {
        let ours = &sides[0].1;
        let both = |figure: fn(&Sample) -> Option<f64>| {
            Some([Spread::of(ours.iter().filter_map(figure))?, Spread::of(theirs.iter().filter_map(figure))?])
        };
        let ratio = Spread::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours.iops / theirs.iops))?;
        let p99_us = both(|sample| sample.p99_us).filter(|_| row.depth == 1);
        Some(Comparison { work: row.name, against, iops: both(|sample| Some(sample.iops))?, ratio, p99_us })
    })
}

fn table(comparisons: &[Comparison]) -> String {
    let line = |it: &Comparison| {
        let figures = |side: usize| {
            let p99 = it.p99_us.map(|p99| format!(", p99 {:.0} µs", p99[side].median)).unwrap_or_default();
            format!("{:.1}k{p99}", it.iops[side].median / 1000.0)
        };
        format!("| {} | {} | {}: {} | {} |\n", it.work, figures(0), it.against, figures(1), it.ratio.show(2))
    };
    String::from_iter(
        ["| Work | Tiderace, IOPS | Against | Ratio |\n|---|---|---|---|\n".into()]
            .into_iter()
            .chain(comparisons.iter().map(line)),
    )
}

/// A bar for each median ratio, and a line for its range. tgt is left out, as it would dwarf the rest.
fn chart(comparisons: &[Comparison]) -> String {
    const LEFT: f64 = 400.0;
    const WIDTH: f64 = 400.0;
    let shown: Vec<_> = comparisons.iter().filter(|it| it.against != "tgt").collect();
    let (highest, height) = (shown.iter().map(|it| it.ratio.high).fold(1.0, f64::max), 20 * shown.len() + 50);
    let x = |ratio: f64| LEFT + WIDTH * ratio / highest;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 850 {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='850' height='{height}' fill='white'/>\n\
         <text x='10' y='18' font-weight='bold'>Tiderace's rate over the other's: median and range</text>\n"
    );
    for (y, Comparison { work, against, ratio, .. }) in (30..).step_by(20).zip(shown) {
        let (colour, text_y, middle) = (if *against == "SPDK" { "#2b6cb0" } else { "#a0aec0" }, y + 11, y + 7);
        let (bar, low, high) = (x(ratio.median) - LEFT, x(ratio.low), x(ratio.high));
        svg += &format!(
            "<text x='390' y='{text_y}' text-anchor='end'>{work}, against {against}</text>\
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
    let runs: Vec<_> = measured.iter().map(|it| json!({ "work": it.row.name, "sides": it.sides })).collect();
    std::fs::write(
        folder.join("results.json"),
        format!("{:#}\n", json!({ "comparisons": comparisons, "runs": runs })),
    )?;
    std::fs::write(folder.join("results.svg"), chart(&comparisons))?;
    println!("{}\nresults.json and results.svg are in {}", table(&comparisons), folder.display());
    Ok(())
}
