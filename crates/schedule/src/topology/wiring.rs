//! A topology's links and switches, indexed.

use std::ops::Range;

use smallvec::SmallVec;

use super::Switch;
use crate::{Error, Schedule, limits};

/// One direction of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// Chunks in a round.
    pub width: u32,
}

impl Link {
    /// A link from one node to another.
    pub fn new(from: usize, to: usize, width: u32) -> Self {
        Self { from: from as u32, to: to as u32, width }
    }
}

/// Links and switches are both *resources*, with a width each. The links are numbered first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wiring {
    /// Ascending.
    links: Vec<Link>,
    switches: Vec<Switch>,
    first_from: Vec<usize>,
    links_to: Vec<Vec<u32>>,
    switches_of: Vec<SmallVec<[u32; 4]>>,
}

impl Wiring {
    pub(super) fn new(nodes: usize, mut links: Vec<Link>, mut switches: Vec<Switch>) -> Result<Self, Error> {
        Error::check_range("nodes", nodes, limits::RANKS)?;
        Error::check_range("links", links.len().max(1), limits::LINKS)?;
        let named = links.iter().flat_map(|link| [link.from, link.to]);
        let named =
            named.chain(switches.iter().flat_map(|switch| switch.from.iter().chain(&switch.to).copied()));
        if let Some(stranger) = named.max().filter(|&node| node as usize >= nodes) {
            return Err(Error::Invalid(format!(
                "rank {stranger} is out of range: ranks are 0 to {}",
                nodes - 1
            )));
        }
        for width in links.iter().map(|link| link.width).chain(switches.iter().map(|switch| switch.width)) {
            Error::check_range(
                "chunks that a link or switch carries in a round",
                width as usize,
                limits::WIDTH,
            )?;
        }
        let covered = switches.iter().map(|switch| switch.from.len() * switch.to.len()).sum::<usize>();
        Error::check_range("pairs of ranks in all switches", covered.max(1), 4 * limits::LINKS)?;
        links.retain(|link| link.from != link.to);
        links.sort_unstable();
        links.dedup();
        if let Some([Link { from, to, .. }, _]) =
            links.array_windows().find(|[a, b]| (a.from, a.to) == (b.from, b.to))
        {
            return Err(Error::Invalid(format!(
                "the link from rank {from} to rank {to} has two different widths"
            )));
        }
        for side in switches.iter_mut().flat_map(|switch| [&mut switch.from, &mut switch.to]) {
            side.sort_unstable();
            side.dedup();
        }
        switches.retain(|switch| !switch.from.is_empty() && !switch.to.is_empty());

        let first_from =
            (0..=nodes as u32).map(|node| links.partition_point(|link| link.from < node)).collect();
        let mut links_to = vec![Vec::new(); nodes];
        (0..).zip(&links).for_each(|(id, link)| links_to[link.to as usize].push(id));
        let mut wiring = Self {
            switches_of: vec![SmallVec::new(); links.len()],
            links,
            switches: Vec::new(),
            first_from,
            links_to,
        };
        let mut by_receivers: Vec<_> = (0..).zip(&switches).collect();
        by_receivers.sort_by_key(|(_, switch)| (switch.to.len(), usize::MAX - switch.from.len()));
        for (id, switch) in by_receivers {
            for (&from, &to) in switch.from.iter().flat_map(|from| switch.to.iter().map(move |to| (from, to)))
            {
                wiring.find(from as usize, to as usize).inspect(|&link| wiring.switches_of[link].push(id));
            }
        }
        Ok(Self { switches, ..wiring })
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.links_to.len()
    }

    /// The links, by sender and then by receiver.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// The switches.
    pub fn switches(&self) -> &[Switch] {
        &self.switches
    }

    /// The links that leave a node.
    pub fn links_from(&self, node: usize) -> Range<usize> {
        self.first_from[node]..self.first_from[node + 1]
    }

    /// The links that enter a node, by sender.
    pub fn links_to(&self, node: usize) -> &[u32] {
        &self.links_to[node]
    }

    /// The link from one node to another.
    pub fn find(&self, from: usize, to: usize) -> Option<usize> {
        let leaving = self.links_from(from);
        Some(leaving.start + self.links[leaving].binary_search_by_key(&to, |link| link.to as usize).ok()?)
    }

    /// The switches that limit a link, from the one with the fewest receivers on.
    pub fn switches_of(&self, link: usize) -> &[u32] {
        &self.switches_of[link]
    }

    /// The number of links and switches.
    pub fn resources(&self) -> usize {
        self.links.len() + self.switches.len()
    }

    /// The resources that a chunk on a link takes.
    pub fn resources_of(&self, link: usize) -> impl Iterator<Item = usize> + Clone {
        self.switches_of(link).iter().map(|&switch| self.links.len() + switch as usize).chain([link])
    }

    /// The width of a resource.
    pub fn width(&self, resource: usize) -> u32 {
        self.links
            .get(resource)
            .map_or_else(|| self.switches[resource - self.links.len()].width, |link| link.width)
    }

    /// The hops from a node to each, or `u16::MAX` where there is no way.
    pub fn distances_from(&self, start: usize) -> Vec<u16> {
        let (mut distances, mut reached) = (vec![u16::MAX; self.nodes()], vec![start]);
        distances[start] = 0;
        let mut next = 0;
        while let Some(&node) = reached.get(next).filter(|_| reached.len() < self.nodes()) {
            for to in self.links[self.links_from(node)].iter().map(|link| link.to as usize) {
                if distances[to] == u16::MAX {
                    distances[to] = distances[node] + 1;
                    reached.push(to);
                }
            }
            next += 1;
        }
        distances
    }

    /// The same with every direction turned round.
    #[must_use]
    pub fn reversed(&self) -> Self {
        let links = self.links.iter().map(|link| Link { from: link.to, to: link.from, ..*link }).collect();
        let switches = self.switches.iter().map(|switch| Switch {
            from: switch.to.clone(),
            to: switch.from.clone(),
            ..*switch
        });
        Self::new(self.nodes(), links, switches.collect())
            .expect("the limits are the same in both directions")
    }

    /// The rounds that each step of a schedule takes, which is 0 if nothing in it leaves a rank.
    /// It is an error if the schedule uses a link that is not there.
    pub fn rounds(&self, schedule: &Schedule) -> Result<Vec<usize>, Error> {
        if schedule.collective.ranks() != self.nodes() {
            return Err(Error::Invalid(format!(
                "the schedule is for {}, but the topology has {}",
                schedule.collective,
                self.nodes()
            )));
        }
        let (mut loads, mut used) = (vec![0usize; self.resources()], Vec::new());
        let rounds_of = |(index, step): (usize, &crate::Step)| {
            for sent in step.transfers.iter().filter(|sent| sent.from != sent.to) {
                let missing = || {
                    Error::Invalid(format!(
                        "step {index} sends from rank {} to rank {}, and the topology has no such link",
                        sent.from, sent.to
                    ))
                };
                let link = ((sent.from as usize) < self.nodes())
                    .then(|| self.find(sent.from as usize, sent.to as usize));
                used.extend(
                    self.resources_of(link.flatten().ok_or_else(missing)?)
                        .inspect(|&resource| loads[resource] += 1),
                );
            }
            let rounds = used
                .drain(..)
                .map(|resource| std::mem::take(&mut loads[resource]).div_ceil(self.width(resource) as usize));
            Ok(rounds.max().unwrap_or(0))
        };
        schedule.steps.iter().enumerate().map(rounds_of).collect()
    }
}
