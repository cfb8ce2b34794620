//! A client for the key-value store of torchrun's agent, PyTorch's TCPStore. A request is a type
//! byte and its arguments; numbers are native, and a string follows its 64-bit length.

use std::io::{Error, ErrorKind, Read, Result, Write};
use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const DELETE: u8 = 8;
const MAGIC: u32 = 0x3c85_f7ce;
const MAX_VALUE: u64 = 1 << 20;

/// One entry of the store.
pub(crate) struct Entry {
    stream: TcpStream,
    key: Vec<u8>,
    timeout: Duration,
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes()[..], bytes].concat()
}

impl Entry {
    pub fn open(host: &str, port: u16, key: &str, timeout: Duration) -> Result<Self> {
        let mut stream = TcpStream::connect((host, port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(Self { stream, key: string(format!("/{key}").as_bytes()), timeout })
    }

    /// The address by which this host reaches the store.
    pub fn own_address(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr()?.ip())
    }

    fn ask<const N: usize>(&mut self, request: &[u8]) -> Result<[u8; N]> {
        let mut answer = [0; N];
        self.stream.write_all(&[request, &self.key].concat())?;
        self.stream.read_exact(&mut answer).map(|()| answer)
    }

    pub fn set(&mut self, value: &[u8]) -> Result<()> {
        self.stream.write_all(&[&[SET][..], &self.key, &string(value)].concat())
    }

    /// Waits until the entry is set.
    pub fn get(&mut self) -> Result<Vec<u8>> {
        let (began, is_one_key_set) = (Instant::now(), [&[CHECK][..], &1u64.to_ne_bytes()].concat());
        while self.ask(&is_one_key_set)? != [0] {
            if began.elapsed() > self.timeout {
                return Err(ErrorKind::TimedOut.into());
            }
            crate::interrupt::check().map_err(|_| ErrorKind::Interrupted)?;
            std::thread::sleep(
                (began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(250)),
            );
        }
        let len = u64::from_ne_bytes(self.ask(&[GET])?);
        let mut value = Vec::new();
        (&self.stream).take(len.min(MAX_VALUE)).read_to_end(&mut value)?;
        if value.len() as u64 == len { Ok(value) } else { Err(Error::from(ErrorKind::InvalidData)) }
    }

    pub fn delete(&mut self) -> Result<()> {
        self.ask::<8>(&[DELETE]).map(drop)
    }
}
