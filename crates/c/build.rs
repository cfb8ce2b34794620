//! Names the library by the version of its ABI.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtutti.so.{}", env!("CARGO_PKG_VERSION_MAJOR"));
}
