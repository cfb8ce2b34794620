//! The matrix that `nvidia-smi topo -m` prints.

use super::{Link, Parts, Topology, each_alone};
use crate::Error;

/// No GPU has more NVLinks. If its row adds up to more, they lead to a switch.
const MOST_NVLINKS: usize = 18;

fn gpu_number(word: &str) -> Option<usize> {
    word.strip_prefix("GPU")?.parse().ok()
}

/// `None` if the text has no such matrix.
pub(super) fn read(name: &str, text: &str) -> Option<Result<Topology, Error>> {
    let plain = |line| anstream::adapter::strip_str(line).to_string().to_ascii_uppercase();
    let lines: Vec<_> = text.split(['\n', '\r']).map(plain).collect();
    let words = lines.iter().map(|line| {
        line.split(|c: char| c.is_whitespace() || ",;|\"".contains(c))
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
    });
    let rows: Vec<_> = words
        .filter(|words| words.len() > 1 && gpu_number(words[0]).is_some() && words.contains(&"X"))
        .collect();
    (!rows.is_empty()).then(|| from_rows(name, &rows))
}

fn from_rows(name: &str, rows: &[Vec<&str>]) -> Result<Topology, Error> {
    let (gpus, mut parts) = (rows.len(), Parts::default());
    for (gpu, row) in rows.iter().enumerate() {
        let invalid = |problem: &str| Error::Invalid(format!("the row of {} {problem}", row[0]));
        if gpu_number(row[0]) != Some(gpu) || row.get(gpu + 1) != Some(&"X") || row.len() <= gpus {
            return Err(invalid(&format!("is not row {gpu} of a matrix of {gpus} GPUs")));
        }
        for (peer, &cell) in row[1..=gpus].iter().enumerate() {
            match (cell, cell.strip_prefix("NV").and_then(|links| links.parse().ok())) {
                _ if rows[peer].get(gpu + 1) != Some(&cell) => {
                    return Err(invalid(&format!("and that of GPU{peer} disagree on their connection")));
                }
                (_, Some(links)) => parts.links.push(Link::new(gpu, peer, links)),
                ("X" | "SYS" | "NODE" | "PHB" | "PXB" | "PIX" | "SOC", _) => {}
                _ => return Err(invalid(&format!("has the unknown connection {cell:?}"))),
            }
        }
        if row.get(gpus + 1).is_some_and(|cell| cell.starts_with("NV")) {
            return Err(invalid("has more GPUs than there are rows"));
        }
    }
    let direct = Topology::new(name, gpus, parts.links.clone(), Vec::new())?.wiring()?;
    let width = parts.links.first().map_or(0, |link| link.width);
    let is_uniform =
        parts.links.len() == gpus * (gpus - 1) && parts.links.iter().all(|link| link.width == width);
    if is_uniform && width as usize * (gpus - 1) > MOST_NVLINKS {
        parts.links.clear();
        parts.connect(&each_alone(0..gpus), width, true, |_, _| false)?;
    } else if direct.distances_from(0).contains(&u16::MAX) {
        // PCIe is worth using only where NVLink does not reach.
        parts.connect(&each_alone(0..gpus), 1, true, |from, to| {
            direct.find(from as usize, to as usize).is_some()
        })?;
    }
    Topology::new(name, gpus, parts.links, parts.switches)
}
