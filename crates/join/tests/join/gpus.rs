//! What only a GPU does: tables that stay there, and its refusals.

use fastrand::Rng;
use strum::VariantArray;
use tutti_ccl::Communicator;
use tutti_join::arrow_schema::DataType;
use tutti_join::gpu::{Gpu, GpuTable};
use tutti_join::{Batches, Device, How, Options, Tuning, join};

use crate::devices::on_gpu;
use crate::joins::keyed;
use crate::reference::{rows_of, sorted};
use crate::skip;
use crate::tables::{join_shares, key_types, payload_types, random_table, shares};

fn joined(gpu: &mut Gpu, tables: [&Batches; 2], options: &Options) -> tutti_join::Result<Vec<GpuTable>> {
    let ([left, right], mut pieces) =
        (tables.map(|table| gpu.upload(table.clone().into()).unwrap()), Vec::new());
    gpu.join(&left, &right, options, |piece| Ok(_ = pieces.push_mut(piece))).map(|_| pieces)
}

#[test]
fn the_kernels_compile_for_old_and_new_gpus() {
    for capability in [(7, 5), (9, 0)] {
        match tutti_join::gpu::module().compile(capability) {
            Err(tutti_cuda::Error::Unavailable(why)) => return skip::skip("nvrtc", why),
            outcome => assert!(outcome.unwrap_or_else(|error| panic!("{error}")).starts_with(b"\x7fELF")),
        }
    }
}

#[test]
fn tables_on_the_gpu_join_as_on_the_cpu() {
    on_gpu(|| {
        let mut rng = Rng::with_seed(9);
        for round in 0..72 {
            let keys: Vec<_> =
                (0..rng.usize(1..3)).map(|_| rng.choice(key_types()).unwrap()[0].clone()).collect();
            let tables = [[0, 40, 5000], [1, 30, 300]].map(|sizes| {
                let payloads: Vec<_> =
                    (0..rng.usize(..3)).map(|_| rng.choice(payload_types()).unwrap()).collect();
                let rows = rng.choice(sizes).unwrap();
                random_table(&mut rng, rows, &keys, &payloads, 100)
            });
            let tuning = Tuning {
                build_left: Some(rng.bool()),
                broadcast: Some(rng.bool()),
                over_decomposition: rng.choice([None, Some(3)]).unwrap(),
                ..Tuning::default()
            };
            let on = Options::on((0..keys.len()).map(|key| format!("k{key}")), How::VARIANTS[round % 6]);
            let (options, ranks) = (Options { nulls_equal: rng.bool(), tuning, ..on }, rng.usize(1..4));
            let [left, right] = tables.each_ref().map(|table| shares(&mut rng, table, ranks));
            let found = Communicator::run_threads(ranks, |comm| {
                let pieces = joined(
                    &mut Gpu::open(comm).unwrap(),
                    [&left[comm.rank()], &right[comm.rank()]],
                    &options,
                )
                .unwrap();
                Ok(pieces.iter().flat_map(|piece| rows_of(&piece.download().unwrap())).collect::<Vec<_>>())
            });
            let expected = sorted(rows_of(&join_shares([&left, &right], &options).0));
            assert!(sorted(found.unwrap().concat()) == expected, "{options:?} at {ranks}, {keys:?}");
        }
    });
}

#[test]
fn pairs_that_outgrow_their_room_come_in_pieces() {
    on_gpu(|| {
        let table = keyed((0..9000).map(|row| row % 30));
        let table = Batches { schema: table.schema(), batches: vec![table] };
        let options = Options { memory_limit: Some(64 << 20), ..Options::on(["k0"], How::Inner) };
        Communicator::run_threads(1, |comm| {
            let pieces = joined(&mut Gpu::open(comm).unwrap(), [&table; 2], &options).unwrap();
            let ids = |column| {
                pieces.iter().flat_map(move |piece| piece.buffers(column).0.download::<u64>().unwrap())
            };
            let pairs = sorted(ids(1).zip(ids(2)).collect());
            let expected =
                (0..9000).flat_map(|left| (left % 30..9000).step_by(30).map(move |right| (left, right)));
            assert!(pairs.into_iter().eq(expected));
            assert!(pieces.len() > 1);
            Ok(())
        })
        .unwrap();
    });
}

#[test]
fn what_a_gpu_does_not_do_is_refused_by_name() {
    on_gpu(|| {
        let [narrow, wide] = [DataType::Int32, DataType::Int64].map(|key| {
            let table = random_table(&mut Rng::with_seed(1), 5, &[key], &[], 5);
            Batches { schema: table.schema(), batches: vec![table] }
        });
        let mut options = Options { device: Device::Cuda, ..Options::on(["k0"], How::Inner) };
        let refusal = |comm: &Communicator| {
            Ok(joined(&mut Gpu::open(comm).unwrap(), [&narrow, &wide], &options).err().unwrap())
        };
        let refusals = Communicator::run_threads(2, refusal).unwrap();
        assert!(
            refusals
                .iter()
                .all(|error| error.to_string().contains("widening k0 from Int32 to Int64 is not supported"))
        );
        options.tuning.compress = Some(true);
        let refusal = |comm: &Communicator| {
            Ok(join(comm, wide.clone().into(), wide.clone().into(), &options).unwrap_err())
        };
        assert_eq!(
            Communicator::run_threads(1, refusal).unwrap()[0].to_string(),
            "compression is not supported on the GPU"
        );
    });
}
