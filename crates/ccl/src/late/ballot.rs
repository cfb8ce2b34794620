//! How voters agree on who has arrived, although any of them may be missing.
//!
//! A voter first announces itself to all. Then, in each round, it sends all one vote: the voters
//! that it knows to be there, once those are a quorum. A set *holds* if each of its members has
//! voted for exactly that set. Any two quorums overlap, so at most one set holds in a round, and
//! whoever reads that round's votes, however late, finds the same one. If none can hold, the voters
//! have learned of more arrivals from each other, and take another round.
//!
//! This is the logic alone, so that a test can try every order of events.

/// A set of voters is one word.
pub(crate) const MAX_VOTERS: usize = 64;

#[derive(Default, Clone, PartialEq, Eq, Hash)]
pub(super) struct Ballot {
    me: usize,
    quorum: u32,
    present: u64,
    /// What this voter tells all others: itself, then its vote in each round.
    said: Vec<u64>,
    /// The index of the current round's vote in what each voter says.
    round: usize,
    /// For each voter, how many of its messages have been read, and the last of them.
    heard: Vec<(usize, u64)>,
}

fn members(set: u64) -> impl Iterator<Item = usize> {
    (0..MAX_VOTERS - set.leading_zeros() as usize).filter(move |voter| set >> voter & 1 == 1)
}

impl Ballot {
    /// Starts afresh. The quorum must be a majority.
    pub fn open(&mut self, me: usize, voters: usize, quorum: usize) {
        (self.me, self.quorum, self.present, self.round) = (me, quorum as u32, 1 << me, 0);
        self.said.clear();
        self.said.push(self.present);
        self.heard.clear();
        self.heard.resize(voters, (0, 0));
    }

    pub fn next_round(&mut self) {
        self.round += 1;
    }

    pub fn everybody(&self) -> u64 {
        u64::MAX >> (MAX_VOTERS - self.heard.len())
    }

    pub fn present(&self) -> u64 {
        self.present
    }

    pub fn said(&self) -> &[u64] {
        &self.said
    }

    /// Whether a voter's next message is for this round or an earlier one. Otherwise it may be data.
    pub fn wants(&self, voter: usize) -> bool {
        voter != self.me && self.heard[voter].0 <= self.round
    }

    pub fn hear(&mut self, voter: usize, set: u64) {
        self.heard[voter] = (self.heard[voter].0 + 1, set);
        self.present |= set & self.everybody();
    }

    pub fn may_vote(&self) -> bool {
        self.said.len() == self.round && self.present.count_ones() >= self.quorum
    }

    pub fn vote(&mut self) {
        self.said.push(self.present);
        self.heard[self.me] = (self.said.len(), self.present);
    }

    fn vote_of(&self, voter: usize) -> Option<u64> {
        let (count, last) = self.heard[voter];
        (count > self.round).then_some(last)
    }

    /// The set that holds in this round, once that is certain. If none can, the next round begins.
    pub fn count(&mut self) -> Option<u64> {
        self.vote_of(self.me)?;
        let votes = || (0..self.heard.len()).filter_map(|voter| self.vote_of(voter));
        let holds = |&set: &u64| members(set).all(|voter| self.vote_of(voter) == Some(set));
        let may_hold =
            |set: u64| members(set).all(|voter| self.vote_of(voter).is_none_or(|vote| vote == set));
        let winner = votes().find(holds);
        let silent = self.heard.len() - votes().count();
        if !votes().any(may_hold) && silent < self.quorum as usize {
            self.next_round();
        }
        winner
    }

    /// A voter whose message is wanted: if possible, one that is known to be there.
    pub fn awaited(&self) -> Option<usize> {
        let wanted = |set| members(set).find(|&voter| self.wants(voter));
        let short_of_quorum = self.present.count_ones() < self.quorum;
        wanted(if short_of_quorum { 0 } else { self.present })
            .or_else(|| wanted(self.everybody() & !self.present))
    }
}

#[cfg(test)]
mod tests {
    use rustc_hash::FxHashSet;

    use super::*;

    /// The voters that have arrived, each with its decisions so far.
    type World = Vec<Option<(Ballot, Vec<u64>)>>;

    struct Rules {
        quorum: usize,
        decisions: usize,
        /// These never come.
        absent: u64,
    }

    impl Rules {
        fn is_finished(&self, ballot: &Ballot, decided: &[u64]) -> bool {
            decided.len() == self.decisions || decided.last() == Some(&ballot.everybody())
        }

        /// The worlds that follow when one voter arrives, reads a message, or votes.
        fn successors(&self, world: &World) -> Vec<World> {
            let mut next = Vec::new();
            for me in (0..world.len()).filter(|me| self.absent >> me & 1 == 0) {
                let mut act = |action: &dyn Fn(&mut Ballot)| {
                    let mut world = world.clone();
                    let (ballot, decided) = world[me].get_or_insert_default();
                    action(ballot);
                    if !self.is_finished(ballot, decided)
                        && let Some(set) = ballot.count()
                    {
                        decided.push(set);
                        (!self.is_finished(ballot, decided)).then(|| ballot.next_round());
                    }
                    next.push(world);
                };
                let Some((ballot, _)) = &world[me] else {
                    act(&|ballot| (ballot.open(me, world.len(), self.quorum), ballot.next_round()).0);
                    continue;
                };
                if ballot.may_vote() {
                    act(&Ballot::vote);
                }
                for peer in (0..world.len()).filter(|&peer| ballot.wants(peer)) {
                    let message =
                        world[peer].as_ref().and_then(|(theirs, _)| theirs.said.get(ballot.heard[peer].0));
                    message.inspect(|&&set| act(&|ballot| ballot.hear(peer, set)));
                }
            }
            next
        }

        fn check(&self, world: &World, is_final: bool) {
            let arrived = || world.iter().flatten();
            for ((ballot, decided), (other, theirs)) in arrived().flat_map(|a| arrived().map(move |b| (a, b)))
            {
                assert!(decided.iter().zip(theirs).all(|(a, b)| a == b), "voters decide differently");
                assert!(decided.iter().all(|&set| members(set).all(|voter| world[voter].is_some())));
                if is_final {
                    assert!(self.is_finished(ballot, decided), "a voter waits for ever");
                    assert!(
                        ballot.me == other.me || ballot.heard[other.me].0 == other.said.len(),
                        "a message is left"
                    );
                    assert!(!ballot.wants(other.me));
                }
            }
        }
    }

    #[test]
    fn voters_agree_and_finish_in_every_order_of_events() {
        for (voters, quorum, decisions, absent) in [(3, 2, 2, 0), (3, 2, 3, 1), (4, 3, 2, 4), (5, 3, 1, 9)] {
            let rules = Rules { quorum, decisions, absent };
            let (mut seen, mut open) = (FxHashSet::default(), vec![vec![None; voters]]);
            while let Some(world) = open.pop() {
                let next = rules.successors(&world);
                rules.check(&world, next.is_empty());
                open.extend(next.into_iter().filter(|world| seen.insert(world.clone())));
            }
            println!("{voters} voters: {} states", seen.len());
        }
    }

    #[test]
    fn so_do_more_voters_in_random_orders() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..1500 {
            let voters = rng.usize(4..9);
            let quorum = rng.usize(voters / 2 + 1..voters);
            let absent = (0..rng.usize(..=voters - quorum)).fold(0, |set, _| set | 1 << rng.usize(..voters));
            let (rules, mut world) = (Rules { quorum, decisions: 3, absent }, vec![None; voters]);
            loop {
                let mut next = rules.successors(&world);
                rules.check(&world, next.is_empty());
                // Favouring the first voters leaves the last ones far behind.
                let Some(choice) = (0..2).filter_map(|_| rng.choice(0..next.len())).min() else { break };
                world = next.swap_remove(choice);
            }
        }
    }
}
