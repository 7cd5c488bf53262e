//! Opens a byte stream to an upstream: plain, over TLS, through a proxy, or to an in-process server.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytes::Bytes;
use http::{Request, Response, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_rustls::builderstates::WantsProtocols2;
use hyper_rustls::{ConfigBuilderExt, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use spendstop_protocol::simulated;
use tokio::io::DuplexStream;
use tower::ServiceExt;

use crate::body::Body;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const PIPE_CAPACITY_BYTES: usize = 64 << 10;

/// Loading the system's certificates takes longer than the rest of startup, so it is deferred to the first call.
static TLS_CONFIG: LazyLock<Result<ClientConfig, String>> = LazyLock::new(|| {
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    let builder = builder.with_native_roots().map_err(|error| error.to_string())?;
    Ok(builder.with_no_client_auth())
});

pub trait Io: hyper::rt::Read + hyper::rt::Write + Send + Unpin {}
impl<T: hyper::rt::Read + hyper::rt::Write + Send + Unpin> Io for T {}

pub struct Stream {
    pub io: Box<dyn Io>,
    pub is_http2: bool,
}

/// Starts serving HTTP/1 on one end of an in-memory pipe. Used by the simulated model and by tests.
pub type InProcessServer = Arc<dyn Fn(DuplexStream) + Send + Sync>;

pub enum Connector {
    Plain,
    Tls,
    TlsViaProxy(Box<Intercept>),
    InProcess(InProcessServer),
}

impl Connector {
    pub fn new(url: &Uri, is_simulated: bool) -> anyhow::Result<Self> {
        Ok(match Matcher::from_env().intercept(url) {
            _ if is_simulated => Self::InProcess(Arc::new(serve_simulated_model)),
            _ if url.scheme_str() == Some("http") => Self::Plain,
            None => Self::Tls,
            Some(proxy) if matches!(proxy.uri().scheme_str(), Some("http" | "https")) => {
                Self::TlsViaProxy(proxy.into())
            }
            Some(_) => bail!("HTTPS_PROXY or ALL_PROXY names a SOCKS proxy; only HTTP proxies are supported"),
        })
    }

    pub async fn connect(&self, url: &Uri) -> anyhow::Result<Stream> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Also stops NAT devices from dropping a connection that is silent while a model is reasoning.
        tcp.set_keepalive(Some(TCP_KEEPALIVE_INTERVAL));
        let url = url.clone();
        let connection = async {
            match self {
                Self::Plain => Ok(to_stream(tcp.oneshot(url).await?)),
                Self::Tls => create_tls_builder()?.enable_http2().wrap_connector(tcp).oneshot(url).await.map(to_stream),
                Self::TlsViaProxy(proxy) => {
                    let mut tunnel = Tunnel::new(proxy.uri().clone(), create_tls_builder()?.wrap_connector(tcp));
                    if let Some(credentials) = proxy.basic_auth() {
                        tunnel = tunnel.with_auth(credentials.clone());
                    }
                    create_tls_builder()?.enable_http2().wrap_connector(tunnel).oneshot(url).await.map(to_stream)
                }
                Self::InProcess(serve_connection) => {
                    let (client_end, server_end) = tokio::io::duplex(PIPE_CAPACITY_BYTES);
                    serve_connection(server_end);
                    Ok(Stream { io: Box::new(TokioIo::new(client_end)), is_http2: false })
                }
            }
        };
        let result = tokio::time::timeout(CONNECT_TIMEOUT, connection).await;
        result.map_err(|_| anyhow!("no connection within {CONNECT_TIMEOUT:?}"))?.map_err(anyhow::Error::from_boxed)
    }
}

fn create_tls_builder() -> Result<HttpsConnectorBuilder<WantsProtocols2>, String> {
    Ok(HttpsConnectorBuilder::new().with_tls_config(TLS_CONFIG.clone()?).https_or_http().enable_http1())
}

fn to_stream(io: impl Io + Connection + 'static) -> Stream {
    Stream { is_http2: io.connected().is_negotiated_h2(), io: Box::new(io) }
}

/// Serves the simulated model over HTTP, so that its calls take the same code path as any other upstream's.
fn serve_simulated_model(stream: DuplexStream) {
    let handle_request = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let generated = simulated::generate_response(head.uri.path(), &body);
        let mut response = Response::new(Body::from(Bytes::from(generated.body)));
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(generated.content_type));
        Ok::<_, Infallible>(response)
    };
    tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(handle_request)));
}
