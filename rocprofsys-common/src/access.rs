//! Who may trace whom: the tests of the kernel's `__ptrace_may_access`, applied for the client.

use crate::record;

record! {
    /// The user on whose behalf a session runs.
    pub struct Client {
        pub uid: u32,
        pub gid: u32,
    }
}

/// What the rule needs to know about a thread.
#[derive(Clone, Copy)]
pub struct Credentials {
    /// Real, effective and saved.
    pub uids: [u32; 3],
    pub gids: [u32; 3],
    pub has_capabilities: bool,
    /// Who made the thread's user namespace, if it is a child of the initial one.
    pub namespace_owner: Option<u32>,
    pub dumpable: bool,
}

/// Why a client may not trace a thread.
pub mod denial {
    pub const NONE: u32 = 0;
    pub const OTHER_USER: u32 = 1;
    pub const OTHER_GROUP: u32 = 2;
    pub const CAPABILITIES: u32 = 3;
    pub const NOT_DUMPABLE: u32 = 4;

    pub fn text(denial: u32) -> &'static str {
        match denial {
            OTHER_USER => "it runs as another user",
            OTHER_GROUP => "it runs under another group",
            CAPABILITIES => "it holds capabilities that you lack",
            _ => "it is not dumpable (a setuid or unreadable program, or PR_SET_DUMPABLE)",
        }
    }
}

impl Client {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    #[inline(always)]
    pub fn is_root(self) -> bool {
        self.uid == 0
    }

    /// Whether the client may see what was recorded for `owner`.
    pub fn may_read(self, owner: u32) -> bool {
        self.is_root() || self.uid == owner
    }

    /// One of [`denial`]. The credentials are only fetched for a client other than root.
    #[inline(always)]
    pub fn denial(self, thread: impl FnOnce() -> Credentials) -> u32 {
        if self.is_root() {
            return denial::NONE;
        }
        let thread = thread();
        let all = |[a, b, c]: [u32; 3], id| a == id && b == id && c == id;
        if !all(thread.uids, self.uid) {
            denial::OTHER_USER
        } else if !all(thread.gids, self.gid) {
            denial::OTHER_GROUP
        } else if thread.has_capabilities && thread.namespace_owner != Some(self.uid) {
            denial::CAPABILITIES
        } else if !thread.dumpable {
            denial::NOT_DUMPABLE
        } else {
            denial::NONE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::denial::*;
    use super::*;

    #[test]
    fn follows_the_ptrace_rules() {
        let own = Credentials {
            uids: [7; 3],
            gids: [8; 3],
            has_capabilities: false,
            namespace_owner: None,
            dumpable: true,
        };
        let capable = Credentials { has_capabilities: true, ..own };
        for (thread, expected) in [
            (own, NONE),
            (Credentials { uids: [7, 7, 0], ..own }, OTHER_USER),
            (Credentials { gids: [8, 9, 8], ..own }, OTHER_GROUP),
            (capable, CAPABILITIES),
            (Credentials { namespace_owner: Some(9), ..capable }, CAPABILITIES),
            (Credentials { namespace_owner: Some(7), ..capable }, NONE),
            (Credentials { dumpable: false, ..own }, NOT_DUMPABLE),
        ] {
            assert_eq!(Client { uid: 7, gid: 8 }.denial(|| thread), expected);
            assert_eq!(Client::ROOT.denial(|| thread), NONE);
        }
    }
}
