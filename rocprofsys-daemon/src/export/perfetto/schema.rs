//! The fields of Perfetto's trace schema that we fill in. It is proto2, so each is optional.

use prost::Message;

pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;

#[derive(Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, optional, tag = "10")]
    pub trusted_packet_sequence_id: Option<u32>,
    #[prost(message, optional, tag = "11")]
    pub track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = "60")]
    pub track_descriptor: Option<Track>,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    pub debug_annotations: Vec<Annotation>,
    #[prost(uint32, optional, tag = "9")]
    pub r#type: Option<u32>,
    #[prost(uint64, optional, tag = "11")]
    pub track_uuid: Option<u64>,
    #[prost(string, optional, tag = "23")]
    pub name: Option<String>,
    #[prost(uint64, optional, tag = "30")]
    pub counter_value: Option<u64>,
    #[prost(fixed64, optional, tag = "47")]
    pub flow_id: Option<u64>,
    #[prost(fixed64, optional, tag = "48")]
    pub terminating_flow_id: Option<u64>,
}

#[derive(Message)]
pub struct Annotation {
    #[prost(string, required, tag = "10")]
    pub name: String,
    #[prost(string, required, tag = "6")]
    pub string_value: String,
}

#[derive(Message)]
pub struct Track {
    #[prost(uint64, required, tag = "1")]
    pub uuid: u64,
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
    #[prost(uint64, optional, tag = "5")]
    pub parent_uuid: Option<u64>,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<Counter>,
}

#[derive(Message)]
pub struct Process {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(string, required, tag = "6")]
    pub process_name: String,
}

#[derive(Message)]
pub struct Thread {
    #[prost(uint32, required, tag = "1")]
    pub pid: u32,
    #[prost(uint32, required, tag = "2")]
    pub tid: u32,
    #[prost(string, required, tag = "5")]
    pub thread_name: String,
}

#[derive(Message)]
pub struct Counter {
    /// 3 is bytes.
    #[prost(uint32, required, tag = "3")]
    pub unit: u32,
}
