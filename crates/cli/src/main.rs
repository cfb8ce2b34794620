//! The `tutti` command as a program of its own. The Python package has it too.

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    Ok(tutti_command::main(vec![std::env::current_exe()?.into()], std::env::args_os().collect()).into())
}
