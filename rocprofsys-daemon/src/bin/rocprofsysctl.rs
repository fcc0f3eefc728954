use clap::Parser;
use rocprofsys::ctl;

fn main() -> std::process::ExitCode {
    rocprofsys::program::main(async || ctl::run(ctl::Arguments::parse()).await)
}
