//! The gRPC methods: each finds out who asks, and hands the work to a blocking thread.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rocprofsys_proto::tracer_server::{Tracer, TracerServer};
use rocprofsys_proto::{self as proto, Chunk, Empty, Report, SessionId, SyncRequest};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::{Router, Server, UdsConnectInfo};
use tonic::{Request, Response, Status};
use tonic_reflection::server::Builder;

use super::daemon::{Daemon, Peer};
use super::watch;
use crate::agent;
use crate::analysis::causal;
use crate::catalog::Catalog;
use crate::probe::doctor;
use crate::refusal::{Refusal, refuse};
use crate::target::process_of_thread;
use crate::text::shortened;

const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 64;
const CHUNK_BYTES: u64 = 1 << 20;

type Reply<T> = Result<Response<T>, Status>;
pub type Stream<T> = ReceiverStream<Result<T, Status>>;

struct Service(Arc<Daemon>);

/// The tracer, with gRPC health and both versions of reflection.
pub fn router(daemon: Arc<Daemon>) -> Result<Router> {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(async move { reporter.set_serving::<TracerServer<Service>>().await });
    let reflection = || {
        let descriptors = [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET];
        descriptors
            .into_iter()
            .fold(Builder::configure(), Builder::register_encoded_file_descriptor_set)
    };
    // Pings find a client that has vanished, and so free its streams.
    let mut server = Server::builder()
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .max_concurrent_streams(MAX_STREAMS);
    let tracer = TracerServer::new(Service(daemon)).max_decoding_message_size(MAX_REQUEST_BYTES);
    Ok(server
        .add_service(tracer)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

impl Service {
    fn peer<T>(&self, request: &Request<T>) -> Result<Peer, Status> {
        if let Some(own) = request.peer_certs().as_ref().and_then(|chain| chain.first()) {
            return super::remote::identify(&self.0.config().remote, own);
        }
        let credentials =
            request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        let credentials = credentials
            .ok_or_else(|| Status::unauthenticated("the connection has no credentials"))?;
        let client =
            rocprofsys_common::access::Client { uid: credentials.uid(), gid: credentials.gid() };
        Ok(Peer { client, pid: credentials.pid().map(|pid| pid as u32), may_trace: true })
    }

    async fn handle<In, Out>(
        &self,
        request: Request<In>,
        work: impl FnOnce(&Daemon, Peer, In) -> Result<Out> + Send + 'static,
    ) -> Reply<Out>
    where
        In: Send + 'static,
        Out: Send + 'static,
    {
        let daemon = self.0.clone();
        let peer = self.peer(&request)?;
        let turn = daemon.allowances(peer.client).turns.acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&daemon, peer, request.into_inner())
        });
        done.await
            .map_err(|_| Status::internal("the request crashed; the daemon's log says why"))?
            .map(Response::new)
            .map_err(status)
    }
}

fn status(error: anyhow::Error) -> Status {
    let text = format!("{error:#}");
    match error.downcast_ref() {
        Some(Refusal::Invalid(_)) => Status::invalid_argument(text),
        Some(Refusal::NotFound(_)) => Status::not_found(text),
        Some(Refusal::Denied(_)) => Status::permission_denied(text),
        Some(Refusal::OverLimit(_)) => Status::resource_exhausted(text),
        Some(Refusal::WrongState(_)) => Status::failed_precondition(text),
        None => {
            tracing::error!("{text}");
            // A verifier's log is long, and gRPC carries the message in a header.
            Status::internal(shortened(&text, 2000))
        }
    }
}

#[tonic::async_trait]
impl Tracer for Service {
    type WatchStream = Stream<proto::WatchBatch>;
    type FetchStream = Stream<Chunk>;

    async fn start(&self, request: Request<proto::StartRequest>) -> Reply<proto::StartReply> {
        self.handle(request, |daemon, peer, request| {
            Ok(proto::StartReply { session: daemon.start(peer, request)? })
        })
        .await
    }

    async fn stop(&self, request: Request<SessionId>) -> Reply<Report> {
        self.handle(request, |daemon, peer, id| daemon.stop(peer.client, id.session)).await
    }

    async fn get_report(&self, request: Request<SessionId>) -> Reply<Report> {
        self.handle(request, |daemon, peer, id| daemon.report(peer.client, id.session)).await
    }

    async fn set(&self, request: Request<proto::SetRequest>) -> Reply<proto::Session> {
        self.handle(request, |daemon, Peer { client, .. }, request| {
            let session = daemon.session(client, request.session)?;
            daemon.admit(client)?;
            session.set(&request.domains)?;
            daemon.describe_running(client, request.session)
        })
        .await
    }

    async fn sync(&self, request: Request<SyncRequest>) -> Reply<Empty> {
        self.handle(request, |daemon, peer, SyncRequest { session, last }| {
            daemon.session(peer.client, session)?.sync(last).map(|()| Empty {})
        })
        .await
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        self.handle(request, |daemon, peer, request| {
            watch::stream(&daemon.session(peer.client, request.session)?.context, &request.domains)
        })
        .await
    }

    async fn fetch(&self, request: Request<SessionId>) -> Reply<Self::FetchStream> {
        self.handle(request, |daemon, peer, id| {
            let Ok(allowance) = daemon.allowances(peer.client).fetches.try_acquire_owned() else {
                refuse!(OverLimit, "you are already fetching too many recordings; let one finish");
            };
            let file = daemon.file(peer.client, id.session)?;
            let total_bytes = file.metadata()?.len();
            let (sender, receiver) = tokio::sync::mpsc::channel(2);
            tokio::spawn(async move {
                let _allowance = allowance;
                for offset in (0..total_bytes).step_by(CHUNK_BYTES as usize) {
                    let mut data = vec![0; CHUNK_BYTES.min(total_bytes - offset) as usize];
                    let read =
                        tokio::task::block_in_place(|| file.read_exact_at(&mut data, offset));
                    if sender
                        .send(read.map(|()| Chunk { data, total_bytes }).map_err(Status::from))
                        .await
                        .is_err()
                    {
                        return;
                    }
                }
            });
            Ok(receiver.into())
        })
        .await
    }

    async fn list(&self, request: Request<Empty>) -> Reply<proto::SessionList> {
        self.handle(request, |daemon, peer, _| {
            Ok(proto::SessionList { sessions: daemon.list(peer.client) })
        })
        .await
    }

    async fn delete(&self, request: Request<SessionId>) -> Reply<Empty> {
        self.handle(request, |daemon, peer, id| {
            daemon.delete(peer.client, id.session).map(|()| Empty {})
        })
        .await
    }

    async fn inspect(&self, request: Request<proto::Target>) -> Reply<proto::Inspection> {
        self.handle(request, |daemon, peer, target| daemon.inspect(peer, target)).await
    }

    async fn get_causal_profile(
        &self,
        request: Request<proto::CausalRequest>,
    ) -> Reply<proto::CausalProfile> {
        self.handle(request, |daemon, peer, request| {
            causal::profile(&daemon.recording(peer.client, request.session)?.0, &request)
        })
        .await
    }

    async fn get_agents(&self, request: Request<Empty>) -> Reply<proto::Agents> {
        self.handle(request, |daemon, peer, _| {
            let is_theirs =
                |pid| process_of_thread(pid).is_some_and(|(_, uid)| peer.client.may_read(uid));
            agent::of_host(&daemon.config().host.sysfs, is_theirs)
        })
        .await
    }

    async fn get_status(&self, request: Request<Empty>) -> Reply<proto::Status> {
        self.handle(request, |daemon, peer, _| Ok(daemon.status(peer.client))).await
    }

    async fn get_domains(&self, request: Request<Empty>) -> Reply<proto::Domains> {
        self.handle(request, |daemon, _, _| Ok(Catalog::new(&daemon.config().domains)?.describe()))
            .await
    }

    async fn doctor(&self, request: Request<Empty>) -> Reply<proto::Checkup> {
        self.handle(request, |daemon, peer, _| {
            Ok(doctor::examine(&daemon.admit(peer.client)?.config.host.sysfs))
        })
        .await
    }
}
