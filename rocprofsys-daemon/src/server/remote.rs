//! The TCP listener. It takes mutual TLS only, and a certificate is worth only what the
//! configuration says of its name.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rocprofsys_common::access::Client;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use x509_parser::extensions::GeneralName;

use super::daemon::{Daemon, Peer};
use crate::config::Remote;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const HANDSHAKES_AT_ONCE: usize = 1024;
/// May ask about the host, but trace and read nothing.
const OBSERVER: &str = "role:observer";
const ADMINISTRATOR: &str = "role:admin";
/// No process or recording has this id.
const NO_USER: u32 = u32::MAX;

pub struct Listener(Arc<Mutex<TlsAcceptor>>);

impl Listener {
    pub async fn serve(address: SocketAddr, daemon: Arc<Daemon>) -> Result<Self> {
        let acceptor = Arc::new(Mutex::new(acceptor(&daemon.config().remote)?));
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        tracing::info!("serving mutual TLS on {}", listener.local_addr()?);
        let (sender, accepted) = tokio::sync::mpsc::channel::<std::io::Result<_>>(16);
        let current = acceptor.clone();
        tokio::spawn(
            super::service::router(daemon)?.serve_with_incoming(ReceiverStream::new(accepted)),
        );
        tokio::spawn(async move {
            let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
            while let Ok(turn) = handshakes.clone().acquire_owned().await {
                let Ok((stream, from)) = listener.accept().await else {
                    // Most likely out of descriptors, for now.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let acceptor = current.lock().clone();
                let sender = sender.clone();
                tokio::spawn(async move {
                    if let Ok(Some(stream)) =
                        tokio::time::timeout(HANDSHAKE_TIME, shake_hands(acceptor, stream, from))
                            .await
                    {
                        let _ = sender.send(Ok(stream)).await;
                    }
                    drop(turn);
                });
            }
        });
        Ok(Self(acceptor))
    }

    /// New connections get the new certificates. Sessions and open connections go on.
    pub fn reload(&self, remote: &Remote) -> Result<()> {
        *self.0.lock() = acceptor(remote)?;
        Ok(())
    }
}

async fn shake_hands(
    acceptor: TlsAcceptor,
    stream: TcpStream,
    from: SocketAddr,
) -> Option<TlsStream<TcpStream>> {
    stream.set_nodelay(true).ok()?;
    let (error, mut stream) = match acceptor.accept(stream).into_fallible().await {
        Ok(stream) => return Some(stream),
        Err(refused) => refused,
    };
    tracing::warn!("refused {from}: {error}");
    // Closing with the client's request unread would reset the connection, and lose the alert
    // that tells it why.
    stream.shutdown().await.ok()?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok().and(None)
}

fn acceptor(remote: &Remote) -> Result<TlsAcceptor> {
    let certificates = |key: &str, path: &std::path::Path| {
        let read =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        read.with_context(|| format!("cannot read remote.{key}, {}", path.display()))
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates("client_ca", &remote.client_ca)?);
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
    )]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .build()
        .context("remote.client_ca holds no certificate")?;
    let key = PrivateKeyDer::from_pem_file(&remote.key)
        .with_context(|| format!("cannot read remote.key, {}", remote.key.display()))?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates("certificate", &remote.certificate)?, key);
    let mut config = config.context("remote.key does not suit remote.certificate")?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

/// Who a verified certificate stands for. It is asked at each request, so a reload or an expiry
/// takes effect on open connections too.
pub fn identify(remote: &Remote, certificate: &CertificateDer) -> Result<Peer, Status> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate)
        .map_err(|_| Status::unauthenticated("your certificate does not parse"))?;
    if !certificate.validity().is_valid() {
        return Err(Status::unauthenticated("your certificate has expired"));
    }
    let alternatives = certificate
        .subject_alternative_name()
        .ok()
        .flatten()
        .map(|names| names.value.general_names.clone())
        .unwrap_or_default();
    let alternatives = alternatives.into_iter().filter_map(|name| match name {
        GeneralName::URI(text) | GeneralName::DNSName(text) | GeneralName::RFC822Name(text) => {
            Some(text)
        }
        _ => None,
    });
    let names: Vec<_> = alternatives
        .chain(certificate.subject().iter_common_name().flat_map(|name| name.as_str()))
        .collect();
    let Some(granted) = names.iter().find_map(|name| remote.identities.get(*name)) else {
        return Err(Status::permission_denied(format!(
            "your certificate's names, {names:?}, are not in this host's remote.identities"
        )));
    };
    let client = match granted.as_str() {
        ADMINISTRATOR => Client::ROOT,
        OBSERVER => Client { uid: NO_USER, gid: NO_USER },
        name => match tokio::task::block_in_place(|| nix::unistd::User::from_name(name)) {
            Ok(Some(user)) => Client { uid: user.uid.as_raw(), gid: user.gid.as_raw() },
            _ => {
                return Err(Status::permission_denied(format!(
                    "remote.identities maps you to {name:?}, which is no user or role on this host"
                )));
            }
        },
    };
    Ok(Peer { client, pid: None, may_trace: granted != OBSERVER })
}
