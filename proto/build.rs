use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=rocprofsys");
    let files = [
        "rocprofsys/v1/service.proto",
        "rocprofsys/v1/recording.proto",
        "rocprofsys/v1/fleet.proto",
    ];
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[derive(serde::Serialize)]")
        .enum_attribute(".", r#"#[serde(rename_all = "snake_case")]"#)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
