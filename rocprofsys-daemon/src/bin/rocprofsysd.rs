use clap::Parser;
use rocprofsys::server;

fn main() -> std::process::ExitCode {
    rocprofsys::program::main(async || server::run(server::Arguments::parse()).await.map(|()| 0))
}
