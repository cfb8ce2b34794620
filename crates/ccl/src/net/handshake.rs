//! Every connection begins with a challenge and response in both directions, by HMAC-SHA256. Only
//! then come notes: JSON, each after its length. Nothing is encrypted.

use std::collections::VecDeque;
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hmac::{Hmac, KeyInit, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

/// How long a caller may take to prove itself.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// With so many callers unproven, the oldest is dropped once it has had `HASTY_TIME`.
const MAX_UNPROVEN: usize = 256;
const HASTY_TIME: Duration = Duration::from_secs(1);
const MAX_NOTE: usize = 64 << 20;

pub(super) type Nonce = [u8; 32];

#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

pub(crate) fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes keys of any length"))
    }

    /// A key that is good only for this purpose.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        Self::new(&self.0.clone().chain_update(b"key").chain_update(purpose).finalize().into_bytes())
    }

    /// The port keeps a process that listens on another from passing the proofs along.
    fn proof(&self, role: &[u8; 6], port: u16, nonces: [&Nonce; 2]) -> Hmac<Sha256> {
        self.0
            .clone()
            .chain_update(role)
            .chain_update(port.to_be_bytes())
            .chain_update(nonces[0])
            .chain_update(nonces[1])
    }
}

async fn read_32(stream: &mut TcpStream) -> Result<Nonce> {
    let mut bytes = Nonce::default();
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

fn denied() -> Error {
    Error::new(ErrorKind::PermissionDenied, "it belongs to another job, or has another secret")
}

/// The caller proves itself first, so a stranger learns nothing that depends on the key.
async fn admit(stream: &mut TcpStream, key: &Key) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mine, port) = (random()?, stream.local_addr()?.port());
    stream.write_all(&mine).await?;
    let (theirs, proof) = (read_32(stream).await?, read_32(stream).await?);
    if key.proof(b"caller", port, [&mine, &theirs]).verify_slice(&proof).is_err() {
        // Lets a caller with the wrong secret tell a refusal from a crash.
        stream.write_all(&Nonce::default()).await?;
        return Err(denied());
    }
    stream.write_all(&key.proof(b"callee", port, [&mine, &theirs]).finalize().into_bytes()).await
}

pub(super) async fn dial(address: SocketAddr, key: &Key) -> Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (theirs, mine) = (read_32(&mut stream).await?, random()?);
    stream
        .write_all(
            &[&mine[..], &key.proof(b"caller", address.port(), [&theirs, &mine]).finalize().into_bytes()]
                .concat(),
        )
        .await?;
    let proof = read_32(&mut stream).await?;
    key.proof(b"callee", address.port(), [&theirs, &mine]).verify_slice(&proof).map_err(|_| denied())?;
    Ok(stream)
}

/// Hands each caller that proves itself, with its first note, to `welcome`. Callers are served at
/// the same time, so a silent or slow one holds up nobody.
pub(super) async fn serve<T: DeserializeOwned + Send, F: Future<Output: Send> + Send + 'static>(
    listener: &TcpListener,
    key: &Key,
    welcome: impl Fn(TcpStream, T) -> F + Clone + Send + 'static,
) -> ! {
    let mut unproven = VecDeque::<(Instant, JoinHandle<()>)>::new();
    loop {
        unproven.retain(|(_, handshake)| !handshake.is_finished());
        let accepted = if unproven.len() < MAX_UNPROVEN { listener.accept().await.ok() } else { None };
        let Some((mut stream, _)) = accepted else {
            unproven
                .iter()
                .take_while(|(since, _)| since.elapsed() > HASTY_TIME)
                .for_each(|(_, handshake)| handshake.abort());
            tokio::time::sleep(Duration::from_millis(2)).await;
            continue;
        };
        let (key, welcome) = (key.clone(), welcome.clone());
        let handshake = async move {
            let opening = async {
                admit(&mut stream, &key).await?;
                receive(&mut stream).await
            };
            if let Ok(Ok(note)) = tokio::time::timeout(HANDSHAKE_TIME, opening).await {
                tokio::spawn(welcome(stream, note));
            }
        };
        unproven.push_back((Instant::now(), tokio::spawn(handshake)));
    }
}

pub(super) fn encode(note: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_vec(note).expect("notes are plain data");
    [&(json.len() as u32).to_be_bytes()[..], &json].concat()
}

pub(super) async fn send(stream: &mut TcpStream, note: &impl Serialize) -> Result<()> {
    stream.write_all(&encode(note)).await
}

pub(super) async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let len = stream.read_u32().await? as usize;
    if len > MAX_NOTE {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut json = vec![0; len];
    stream.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}
