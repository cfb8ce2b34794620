//! Where there is no GPU, tests run on a stand-in: a CUDA driver, NVRTC and NCCL that work on the host.
//! It also has Synapse and HCCL, which see as many Gaudis as `STAND_IN_GAUDIS` says.
//! It runs the kernels' own source, and can play several GPUs. It proves logic, and nothing about a GPU's
//! memory model or scheduling.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

const FILES: [(&str, &str); 6] = [
    ("mailboxes.h", include_str!("mailboxes.h")),
    ("hccl.cpp", include_str!("hccl.cpp")),
    ("driver.cpp", include_str!("driver.cpp")),
    ("nvrtc.cpp", include_str!("nvrtc.cpp")),
    ("nccl.cpp", include_str!("nccl.cpp")),
    ("host_primitives.cuh", include_str!("primitives.cuh")),
];

fn build() -> String {
    let version = BuildHasherDefault::<DefaultHasher>::new().hash_one(FILES);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{version:x}"));
    if !folder.exists() {
        let draft = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        FILES.iter().for_each(|(name, text)| std::fs::write(draft.path().join(name), text).unwrap());
        let mut command = Command::new("g++");
        command.args(
            "-std=c++20 -O1 -g -shared -fPIC driver.cpp nvrtc.cpp nccl.cpp hccl.cpp -o libcuda.so".split(' '),
        );
        assert!(command.arg(format!("-DFOLDER={folder:?}")).current_dir(&draft).status().unwrap().success());
        for name in ["libnvrtc.so", "libnccl.so.2", "libSynapse.so"] {
            std::os::unix::fs::symlink("libcuda.so", draft.path().join(name)).unwrap();
        }
        // Another process may have been quicker.
        _ = std::fs::rename(&draft, &folder);
    }
    folder.into_os_string().into_string().unwrap()
}

/// The variables with which a process uses the stand-in.
pub fn variables() -> Vec<(&'static str, &'static str)> {
    static FOLDER: LazyLock<String> = LazyLock::new(build);
    vec![("LD_LIBRARY_PATH", &FOLDER), ("XDG_CACHE_HOME", &FOLDER)]
}
