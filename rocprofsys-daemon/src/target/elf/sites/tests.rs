use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// One function at address 0, with no frame anywhere.
impl super::super::flow::Code for Vec<u8> {
    fn extent(&self, _: u64) -> Option<Range<u64>> {
        None
    }
    fn bytes(&self, _: &Range<u64>) -> Option<&[u8]> {
        Some(self)
    }
    fn has_frame_at(&self, _: u64) -> bool {
        false
    }
}

fn decode(hex: &str) -> Flow {
    let code: Vec<u8> =
        hex.split_whitespace().map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    Flow::decode(&code, 0..code.len() as u64).unwrap()
}

fn site(hex: &str, arguments: usize) -> (u64, u16, bool) {
    let site = entry_site(&decode(hex), arguments).unwrap();
    (site.address, site.frame_bytes, site.emulated)
}

#[test]
fn takes_the_first_emulated_instruction_that_leaves_the_arguments_intact() {
    // sub $16,%rsp; mov $1,%esi; push %rbx; ret
    let code = "48 83 ec 10  be 01 00 00 00  53  c3";
    assert_eq!(site(code, 1), (9, 16, true));
    assert_eq!(site(code, 2), (0, 0, false));
}

#[test]
fn a_spin_lock_is_probed_after_its_loop() {
    // lock decl (%rdi); jne spin; xor %eax,%eax; ret; spin: pause; cmpl $0,(%rdi); jg 0; jmp spin
    assert_eq!(site("f0 ff 0f  75 03  31 c0  c3  f3 90  83 3f 00  7f f1  eb f7", 1), (5, 0, false));
}

#[test]
fn a_forwarder_names_its_table_and_slot() {
    // mov 0x100(%rip),%rax; jmp *0x10(%rax)
    let expected = Exits::Forwarded { table: 0x107, slot: 0x10 };
    assert_eq!(exits(&decode("48 8b 05 00 01 00 00  ff 60 10")), expected);
    // The same through a register: mov 0x10(%rax),%rax; jmp *%rax
    assert_eq!(exits(&decode("48 8b 05 00 01 00 00  48 8b 40 10  ff e0")), expected);
    // A PLT stub, jmp *0x100(%rip), leads to code that others call too.
    assert!(matches!(exits(&decode("ff 25 00 01 00 00")), Exits::Unknown(_)));
}

/// Every instruction that objdump finds, by address.
fn disassemble(path: &str) -> HashMap<u64, String> {
    let listing = std::process::Command::new("objdump")
        .args(["-d", "--no-show-raw-insn", path])
        .output()
        .unwrap()
        .stdout;
    let line = |line: &str| {
        line.trim()
            .split_once(":\t")
            .and_then(|(address, text)| Some((u64::from_str_radix(address, 16).ok()?, text.into())))
    };
    String::from_utf8(listing).unwrap().lines().filter_map(line).collect()
}

#[test]
fn objdump_agrees_with_every_site_in_glibc_libnuma_and_rocr() {
    let system = ["libc.so.6", "libnuma.so.1", "libhsa-runtime64.so.1"]
        .map(|name| format!("/lib/x86_64-linux-gnu/{name}"));
    for path in system.into_iter().chain([concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../target/tools/rocr/lib/libhsa-runtime64.so.1"
    )
    .into()])
    {
        let elf =
            Elf::parse(std::fs::read(&path).expect("run `cargo xtask setup`").leak()).unwrap();
        let listing = disassemble(&path);
        let wanted: Vec<_> = elf.functions(false).map(|(name, _)| (name.to_owned(), 1)).collect();
        let mut probeable = 0;
        for ((name, _), plan) in wanted.iter().zip(elf.plans(&wanted).into_iter().flatten()) {
            let at = |address: u64| {
                listing.get(&address).unwrap_or_else(|| {
                    panic!("{name}: no instruction starts at {address:#x} of {path}")
                })
            };
            if let Ok(site) = plan.entry {
                let text = at(site.address);
                assert!(!text.contains("lock") || text.contains('<'), "{name}: {text}");
                assert_eq!(
                    site.emulated,
                    text.starts_with('j') || text.starts_with("push"),
                    "{name}: {text}"
                );
                probeable += 1;
            }
            if let Exits::Returns(exits) | Exits::Partial(exits) = plan.exits {
                exits.into_iter().for_each(|exit| assert!(at(exit).contains("ret"), "{name}"));
            }
        }
        assert!(
            probeable * 100 >= wanted.len() * 98 && probeable > 50,
            "{probeable} of {} in {path}",
            wanted.len()
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(2000)
    })]

    /// Runs random code along a random path, and watches the chosen site.
    #[test]
    fn a_call_that_returns_passes_the_site_once_with_its_argument(
        program in prop::collection::vec((0..7usize, 0..12usize), 1..12),
        mut branches in any::<u64>(),
    ) {
        // Two bytes each: nop, xor %edi, xor %eax, push %r12, rep ret, jne, jmp.
        let encode = |(at, &(operation, target)): (usize, &(usize, usize))| {
            let offset = (2 * (target % program.len()) as i8 - 2 * at as i8 - 2) as u8;
            [[0x66, 0x90], [0x31, 0xff], [0x31, 0xc0], [0x41, 0x54], [0xf3, 0xc3], [0x75, offset], [0xeb, offset]][operation]
        };
        let code: Vec<u8> = program.iter().enumerate().flat_map(encode).chain([0xf3, 0xc3]).collect();
        let Ok(site) = entry_site(&Flow::decode(&code, 0..code.len() as u64).unwrap(), 1) else { return Ok(()) };
        let (mut at, mut passes, mut disturbed) = (0, 0, false);
        for _ in 0..200 {
            if 2 * at as u64 == site.address {
                passes += 1;
                prop_assert!(!disturbed && passes == 1);
            }
            let (operation, target) = program.get(at).copied().unwrap_or((4, 0));
            branches = branches.rotate_right(1);
            disturbed |= operation == 1 || operation == 3;
            if operation == 4 {
                prop_assert_eq!(passes, 1);
                break;
            }
            at = if operation == 6 || operation == 5 && branches & 1 == 1 { target % program.len() } else { at + 1 };
        }
    }
}
