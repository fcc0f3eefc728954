//! The `rocprofsys.v1` gRPC API: its messages, client and server. Messages also serialise, with
//! serde, to the JSON that `rocprofsysctl --json` prints.

#![expect(clippy::allow_attributes_without_reason, reason = "tonic generates them")]
#![expect(clippy::too_many_lines, reason = "tonic generates the server")]

tonic::include_proto!("rocprofsys.v1");

/// The encoded `FileDescriptorSet`, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
