//! Topologies from names and files.

use fastrand::Rng;
use tutti_schedule::Topology;
use tutti_schedule::topology::Wiring;

use crate::msccl::damage;

fn named(name: &str) -> Wiring {
    name.parse::<Topology>().unwrap().wiring().unwrap()
}

fn read(text: &str) -> Result<Wiring, String> {
    Topology::from_text("test", text)
        .and_then(|topology| topology.wiring())
        .map_err(|error| error.to_string())
}

fn nvidia_smi(gpus: usize, cell: impl Fn(usize, usize) -> String) -> String {
    let header: String = (0..gpus).map(|gpu| format!("GPU{gpu}\t")).collect();
    let row = |a| {
        format!(
            "GPU{a}\t{}SYS\t0-19,40-59\t0\t\tN/A\n",
            (0..gpus).map(|b| if a == b { " X \t".into() } else { cell(a, b) + "\t" }).collect::<String>()
        )
    };
    let rows: String = (0..gpus).map(row).collect();
    format!(
        "$ nvidia-smi topo -m\n\t\x1b[4m{header}NIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n{rows}NIC0\tSYS\t X\n\nLegend:\n\n  X    = Self\n  NV#  = Connection traversing a bonded set of # NVLinks\n"
    )
}

#[test]
fn a_typed_file_gives_the_named_topology_however_it_is_saved() {
    let ring = "ranks 4\nlink 0 1\nlink 1 2 1  # the width\nlink 3 2\none-way 3 0\noneway 0 3\n";
    for text in [
        ring.into(),
        ring.to_uppercase(),
        ring.replace(' ', ";").replace('\n', "\r\n\r\n"),
        format!("Switch 2 boards\rversion: 1\r{ring}"),
    ] {
        assert_eq!(read(&text), Ok(named("ring:4")), "{text}");
    }
    assert_eq!(read("ranks 5\nswitch 1 0-3, 4"), Ok(named("hub:5")));
    let both = read("ranks 3\nswitch 2 0-2\nlink 0 1 7").unwrap();
    assert_eq!(
        [(0, 1), (0, 2)]
            .map(|(a, b)| both.find(a, b).map(|link| (both.width(link), both.switches_of(link).len()))),
        [Some((7, 0)), Some((2, 2))]
    );
}

#[test]
fn a_wrong_line_is_named() {
    for (text, cause) in [
        ("link 0 1", "line 1: `ranks N` must come first"),
        ("ranks 2\n\nlink 0 2", "line 3: rank 2 is out of range"),
        ("ranks 2\nlnk 0 1", "line 2: unknown statement \"lnk\""),
        ("ranks 2\nlink 0 1 1.5", "\"1.5\" is not a whole number"),
        ("ranks 2\nlink 0 1 0", "from 1 to 65536, not 0"),
        ("ranks 2\nlink 0 1 1\nlink 1 0 2", "two different widths"),
        ("version 2\nranks 2", "has version 2"),
        ("ranks 9000\nswitch 1 0-8999", "the number of links"),
        ("", "neither a topology file"),
    ] {
        assert!(read(text).is_err_and(|error| error.contains(cause)), "{text}: {:?}", read(text).err());
    }
}

#[test]
fn nvidia_smi_gives_nvlinks_a_switch_or_pcie() {
    let dgx1 = named("dgx1");
    let text =
        nvidia_smi(8, |a, b| dgx1.find(a, b).map_or("SYS".into(), |link| format!("NV{}", dgx1.width(link))));
    for text in [
        text.clone(),
        text.replace('\t', "    "),
        text.to_lowercase().replace('\n', "\r\n"),
        text.replace("GPU3\t", "\x1b[1mGPU3\x1b[0m\t"),
    ] {
        assert_eq!(read(&text), Ok(dgx1.clone()));
    }
    assert_eq!(read(&nvidia_smi(8, |_, _| "NV18".into())), read("ranks 8\nswitch 18 0-7"));
    assert!(read(&nvidia_smi(4, |_, _| "NV6".into())).unwrap().switches().is_empty());
    let pairs = nvidia_smi(4, |a, b| if a / 2 == b / 2 { "NV12" } else { "PXB" }.into());
    assert_eq!(read(&pairs), read("ranks 4\nlink 0 1 12\nlink 2 3 12\nswitch 1 0-3"));
    let cut_short: String = text.lines().take(7).map(|line| format!("{line}\n")).collect();
    assert!(read(&cut_short).unwrap_err().contains("more GPUs than there are rows"));
}

#[test]
fn no_damaged_topology_makes_a_reader_panic() {
    let json = r#"{"msccl_type": "topology", "name": "t", "switches": [[[0], [1, 2], 1, "out"]], "links": [[0, 1, 1], [2, 0, 1], [1, 1, 0]]}"#;
    let (mut rng, mut accepted) = (Rng::with_seed(4), 0);
    for text in
        [json, "ranks 4\nlink 0 1 2\none-way 1 2\nswitch 2 0-2 3\n", &nvidia_smi(3, |_, _| "NV2".into())]
    {
        assert!(read(text).is_ok());
        accepted += (0..2000).filter(|_| read(&damage(text, &mut rng)).is_ok()).count();
    }
    assert!((300..5000).contains(&accepted), "{accepted}");
}
