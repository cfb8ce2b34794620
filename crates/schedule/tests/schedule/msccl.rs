//! msccl's formats, against a plain runtime for the XML.

use std::collections::HashMap;

use fastrand::Rng;
use tutti_schedule::msccl::{MscclAlgorithm, Runtime, XmlOptions};
use tutti_schedule::{Algorithm, Collective, Error, Kind, Multiroot, Schedule, Topology, Verified};

use crate::built_ins;
use crate::random_schedule::random_schedule;

type Element = HashMap<String, String>;

/// A thread block: its rank, its attributes, its steps, how many it has done, and the last that it has published.
struct Block(usize, Element, Vec<Element>, usize, i64);

fn number(element: &Element, name: &str) -> i64 {
    element[name].parse().unwrap()
}

fn blocks(xml: &str) -> (Element, Vec<Block>) {
    let (mut program, mut rank, mut blocks) = (Element::new(), 0, Vec::<Block>::new());
    for line in xml.lines().map(str::trim).filter(|line| !line.starts_with("</")) {
        let words: Vec<_> = line.split('"').collect();
        let element: Element = words
            .chunks_exact(2)
            .map(|pair| (pair[0].rsplit(' ').next().unwrap().replace('=', ""), pair[1].into()))
            .collect();
        match &line[1..3] {
            "al" => program = element,
            "gp" => rank = number(&element, "id") as usize,
            "tb" => blocks.push(Block(rank, element, Vec::new(), 0, -1)),
            _ => blocks.last_mut().unwrap().2.push(element),
        }
    }
    (program, blocks)
}

/// Runs thread blocks in a random order on numbers, with no buffering at all, and checks the outputs.
fn run(xml: &str, collective: Collective, rng: &mut Rng) {
    let (program, mut blocks) = blocks(xml);
    let chunks = number(&program, "nchunksperloop") as usize / collective.most_blocks();
    let datum = |rank: usize, id: usize, chunk: usize| {
        Rng::with_seed((rank << 40 | id << 20 | chunk) as u64).u64(..1 << 50)
    };
    let address = |rank: usize, buffer: &str, index: usize| match collective.alias(rank, index / chunks) {
        Some(block) if buffer == "i" && program["inplace"] == "1" => {
            (rank, "o".to_owned(), block * chunks + index % chunks)
        }
        _ => (rank, buffer.to_owned(), index),
    };
    let slots = |blocks: fn(Collective, usize) -> usize| {
        (0..collective.ranks())
            .flat_map(move |rank| (0..blocks(collective, rank) * chunks).map(move |index| (rank, index)))
    };
    let input = |(rank, index): (usize, usize)| {
        (
            address(rank, "i", index),
            datum(rank, collective.input_block_id(rank, index / chunks), index % chunks),
        )
    };
    let mut memory: HashMap<_, _> = slots(Collective::input_blocks).map(input).collect();
    let place = |Block(rank, _, steps, done, _): &Block, side: &str| {
        address(
            *rank,
            &steps[*done][&format!("{side}buf")],
            number(&steps[*done], &format!("{side}off")) as usize,
        )
    };
    loop {
        let is_ready = |Block(rank, _, steps, done, _): &Block| {
            let has_published = |step: &Element| {
                blocks.iter().any(|other| {
                    other.0 == *rank && other.1["id"] == step["depid"] && other.4 >= number(step, "deps")
                })
            };
            steps.get(*done).is_some_and(|step| step["depid"] == "-1" || has_published(step))
        };
        let mut ready: Vec<_> = (0..blocks.len()).filter(|&index| is_ready(&blocks[index])).collect();
        rng.shuffle(&mut ready);
        let sender_of = |Block(rank, own, ..): &Block| {
            let sends_here = |other: &Block| {
                (number(own, "recv"), number(&other.1, "send"), &own["chan"])
                    == (other.0 as i64, *rank as i64, &other.1["chan"])
            };
            ready.iter().copied().find(|&other| sends_here(&blocks[other]))
        };
        let can_run = |&index: &usize| match (&*blocks[index].1["send"], &*blocks[index].1["recv"]) {
            ("-1", "-1") => Some((index, None)),
            ("-1", _) => Some((index, Some(sender_of(&blocks[index])?))),
            _ => None,
        };
        let Some((index, sender)) = ready.iter().find_map(can_run) else { break };
        let (block, arriving) =
            (&blocks[index], sender.map_or(0, |sender| memory[&place(&blocks[sender], "src")]));
        let value = match &*block.2[block.3]["type"] {
            "r" => Some(arriving),
            "rrc" | "cpy" => Some(arriving + memory[&place(block, "src")]),
            "re" => Some(memory[&place(block, "dst")] + memory[&place(block, "src")]),
            _ => None,
        };
        memory.extend(value.map(|value| (place(block, "dst"), value)));
        for index in sender.into_iter().chain([index]) {
            let Block(_, _, steps, done, published) = &mut blocks[index];
            *published = if steps[*done]["hasdep"] == "1" { *done as i64 } else { *published };
            *done += 1;
        }
    }
    assert!(blocks.iter().all(|block| block.3 == block.2.len()), "deadlock");
    for (rank, index) in slots(Collective::output_blocks) {
        let id = collective.output_block_id(rank, index / chunks);
        let expected: u64 =
            collective.contributors(rank, index / chunks).map(|from| datum(from, id, index % chunks)).sum();
        assert_eq!(memory[&(rank, "o".into(), index)], expected);
    }
}

fn samples(rng: &mut Rng) -> Vec<Verified> {
    let mut collectives: Vec<_> =
        Kind::BUILT_IN.iter().map(|&kind| Collective::rooted(kind, 4, 2).unwrap()).collect();
    collectives.push(Collective::multiroot(Multiroot::Scatter, 3, &[2, 0]).unwrap());
    let random: Vec<_> = collectives
        .iter()
        .flat_map(|&collective| [(); 6].map(|()| random_schedule(collective, rng)))
        .collect();
    let built_in = [1, 2, 5]
        .into_iter()
        .flat_map(built_ins)
        .map(|(algorithm, collective)| algorithm.generate(collective).unwrap());
    built_in.chain(random).map(|schedule| schedule.verify().unwrap()).collect()
}

#[test]
fn written_xml_computes_its_collective_in_any_order_and_reads_back() {
    let mut rng = Rng::with_seed(1);
    for schedule in samples(&mut rng) {
        let options =
            XmlOptions { in_place: rng.bool(), instances: rng.usize(1..3), ..XmlOptions::default() };
        let xml = schedule.to_msccl_xml(options).unwrap();
        run(&xml, schedule.collective, &mut rng);
        let expected = Some(schedule.collective).filter(|collective| collective.kind() == Kind::Custom);
        let read =
            Verified::from_msccl_xml(&xml, expected).unwrap_or_else(|error| panic!("{error} in\n{xml}"));
        assert!(
            read.collective.parts() == schedule.collective.parts() || read.collective.ranks() < 3,
            "{} as {}",
            schedule.collective,
            read.collective
        );
    }
}

#[test]
fn xml_keeps_to_each_runtimes_limits_or_says_which_it_is_past() {
    let ring = |ranks| {
        Algorithm::Ring
            .generate(Collective::new(Kind::ReduceScatter, ranks).unwrap())
            .unwrap()
            .verify()
            .unwrap()
    };
    let xml = ring(70).to_msccl_xml(XmlOptions { runtime: Runtime::Azure, ..XmlOptions::default() }).unwrap();
    let (program, blocks) = blocks(&xml);
    assert!(blocks.iter().all(|block| block.2.len() <= 64));
    assert_eq!([&program["coll"], &program["outofplace"]], ["reducescatter", "1"]);
    assert_eq!(Verified::from_msccl_xml(&xml, None).unwrap().steps.len(), 69);
    let wide =
        Algorithm::OneShot.generate(Collective::new(Kind::Alltoall, 80).unwrap()).unwrap().verify().unwrap();
    assert!(wide.to_msccl_xml(XmlOptions::default()).unwrap_err().to_string().contains("128 thread blocks"));
}

/// An in-place allreduce of two ranks. Each step is `TYPE DEPID HASDEP`, on chunk 0 of the input.
fn two_ranks(threads: [&[(i32, i32, &[&str])]; 2]) -> String {
    let step = |(index, step): (usize, &&str)| {
        let [code, awaited, publishes] = step.split(' ').collect::<Vec<_>>()[..] else { unreachable!() };
        format!(
            r#"<step s="{index}" type="{code}" srcbuf="i" srcoff="0" dstbuf="i" dstoff="0" cnt="1" depid="{awaited}" deps="0" hasdep="{publishes}"/>"#
        )
    };
    let block = |(id, (send, recv, steps)): (usize, &(i32, i32, &[&str]))| {
        format!(
            r#"<tb id="{id}" send="{send}" recv="{recv}" chan="0">{}</tb>"#,
            steps.iter().enumerate().map(step).collect::<String>()
        )
    };
    let gpu = |id: usize| {
        format!(
            r#"<gpu id="{id}" i_chunks="1" o_chunks="0" s_chunks="0">{}</gpu>"#,
            threads[id].iter().enumerate().map(block).collect::<String>()
        )
    };
    format!(
        r#"<algo name="a" proto="LL" nchannels="1" nchunksperloop="1" ngpus="2" coll="allreduce" inplace="1">{}{}</algo>"#,
        gpu(0),
        gpu(1)
    )
}

#[test]
fn a_faulty_program_is_rejected_with_its_place_and_cause() {
    let root: &[_] = &[(1, 1, &["rrcs -1 0"][..])];
    assert!(Schedule::from_text(&two_ranks([root, &[(0, 0, &["s -1 0", "r -1 0"])]])).is_ok());
    assert!(
        Schedule::from_text(&two_ranks([root, &[(0, -1, &["s -1 0"]), (-1, 0, &["r -1 0"])]])).is_ok(),
        "ordered by way of the peer"
    );
    for (threads, cause) in [
        (
            [root, &[(0, 0, &["s -1 0", "rrc -1 0"])]],
            "gpu 1, tb 0, step 1: the contribution of rank 1 is added twice",
        ),
        ([root, &[(0, 0, &["r -1 0", "s -1 0"])]], "gpu 0, tb 0, step 0: deadlock"),
        ([root, &[(0, -1, &["s -1 0"]), (-1, 0, &["r 0 0"])]], "tb 0 has no step from 0 on with hasdep=1"),
        ([root, &[(0, 0, &["s -1 0"])]], "nothing receives what it sends"),
        (
            [&[(1, 1, &["s -1 0", "rrc -1 0"])], &[(0, -1, &["s -1 0"]), (-1, 0, &["rrc -1 0"])]],
            "it races with tb",
        ),
        ([&[(1, 1, &["rrs -1 0"])], &[(0, 0, &["s -1 0", "r -1 0"])]], "lacks the contribution of rank 1"),
    ] {
        let error = Schedule::from_text(&two_ranks(threads)).unwrap_err();
        assert!(
            matches!(error, Error::Faulty(_) | Error::Rejected(_)) && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_program_must_stay_within_its_buffers_and_channels() {
    let scatter =
        Algorithm::Ring.generate(Collective::new(Kind::ReduceScatter, 3).unwrap()).unwrap().verify().unwrap();
    let xml = scatter.to_msccl_xml(XmlOptions::default()).unwrap();
    let stray = r#"<tb id="2" send="-1" recv="-1" chan="0"><step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/></tb></gpu>"#;
    for (text, cause) in [
        (xml.replacen("</gpu>", stray, 1), "output[2] is outside"),
        (xml.replace("chan=\"0", "chan=\"7"), "past nchannels"),
    ] {
        assert!(Schedule::from_text(&text).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn json_reads_back_or_is_refused_for_its_second_sum() {
    let mut outcomes = [0; 2];
    for schedule in samples(&mut Rng::with_seed(2)) {
        let topology: Topology = format!("hub:{}", schedule.collective.ranks()).parse().unwrap();
        match schedule.to_msccl_json(&topology) {
            Ok((text, _)) => {
                let read = MscclAlgorithm::from_json(&text).unwrap();
                assert_eq!(read.topology.wiring(), topology.wiring());
                assert_eq!(read.schedule.verify().unwrap().collective.parts(), schedule.collective.parts());
                outcomes[0] += 1;
            }
            Err(error) => {
                assert!(
                    error.to_string().contains("two sums") && schedule.name == "random",
                    "{}: {error}",
                    schedule.name
                );
                outcomes[1] += 1;
            }
        }
    }
    assert!(outcomes[0] > 200 && outcomes[1] > 0, "{outcomes:?}");
}

/// Replaces, drops or repeats a few words and numbers.
pub fn damage(text: &str, rng: &mut Rng) -> String {
    let mut words: Vec<_> = text.split_inclusive(|c: char| !c.is_alphanumeric()).map(str::to_owned).collect();
    for _ in 0..rng.usize(1..4) {
        let (at, other) = (rng.usize(..words.len()), words[rng.usize(..words.len())].clone());
        let number = *rng
            .choice(&[
                "0",
                "1",
                "2",
                "3",
                "-1",
                "70",
                "65536",
                "2147483647",
                "4294967295",
                "99999999999999999999",
            ])
            .unwrap();
        let numbers: Vec<_> =
            (0..words.len()).filter(|&at| words[at].starts_with(char::is_numeric)).collect();
        match (rng.usize(..8), rng.choice(numbers)) {
            (0, _) => words[at].clear(),
            (1, _) => words[at] += &other,
            (2, _) | (_, None) => words[at] = other,
            (_, Some(at)) => {
                words[at] = format!("{number}{}", words[at].trim_start_matches(char::is_numeric))
            }
        }
    }
    words.concat()
}

#[test]
fn no_damaged_file_makes_a_reader_panic() {
    let (mut rng, mut accepted) = (Rng::with_seed(3), 0);
    let topology = "hub:3".parse().unwrap();
    let multiroot = random_schedule(Collective::multiroot(Multiroot::Gather, 3, &[1, 2]).unwrap(), &mut rng);
    let built_in = [Kind::Allreduce, Kind::Allgather, Kind::Reduce]
        .map(|kind| Algorithm::Ring.generate(Collective::new(kind, 3).unwrap()).unwrap());
    for schedule in built_in.into_iter().chain([multiroot]).map(|schedule| schedule.verify().unwrap()) {
        let xml = schedule.to_msccl_xml(XmlOptions { in_place: true, ..XmlOptions::default() }).unwrap();
        for text in [xml, schedule.to_json()]
            .into_iter()
            .chain(schedule.to_msccl_json(&topology).map(|(text, _)| text))
        {
            for text in (0..1000).map(|_| damage(&text, &mut rng)) {
                let read = || {
                    Schedule::from_text(&text).and_then(Schedule::verify).is_ok()
                        | Collective::from_json(&text).is_ok()
                };
                accepted += usize::from(std::panic::catch_unwind(read).unwrap_or_else(|_| panic!("{text}")));
            }
        }
    }
    assert!((100..10_000).contains(&accepted), "{accepted}");
}
