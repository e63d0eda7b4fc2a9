//! One side of a handshake in OpenSSL, on buffers. The `openssl` crate has pre-shared keys only with SHA-256, so this
//! declares the calls for those of TLS 1.3.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_uchar};
use std::io::{self, Read, Write};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use foreign_types::ForeignTypeRef;
use openssl::error::ErrorStack;
use openssl::ex_data::Index;
use openssl::ssl::{
    ErrorCode, Ssl, SslContext, SslMethod, SslOptions, SslRef, SslSessionCacheMode, SslStream, SslVerifyMode,
    SslVersion,
};
use openssl_sys::{EVP_MD, SSL, SSL_CIPHER, SSL_CTX, SSL_SESSION, SSL_SESSION_free, TLS1_3_VERSION};

use crate::suite::TrafficSecret;
use crate::{Identity, Secrets, Suite};

/// Linux offers one identity for each key that it has for the subsystem.
const MAX_IDENTITIES: usize = 8;
const NO_REASON: &str = "OpenSSL gives no reason";

type FindSession = unsafe extern "C" fn(*mut SSL, *const c_uchar, usize, *mut *mut SSL_SESSION) -> c_int;
type UseSession =
    unsafe extern "C" fn(*mut SSL, *const EVP_MD, *mut *const c_uchar, *mut usize, *mut *mut SSL_SESSION) -> c_int;

unsafe extern "C" {
    fn SSL_CTX_set_psk_find_session_callback(context: *mut SSL_CTX, callback: FindSession);
    fn SSL_CTX_set_psk_use_session_callback(context: *mut SSL_CTX, callback: UseSession);
    fn SSL_CIPHER_find(ssl: *mut SSL, number: *const c_uchar) -> *const SSL_CIPHER;
    fn SSL_SESSION_new() -> *mut SSL_SESSION;
    fn SSL_SESSION_set1_master_key(session: *mut SSL_SESSION, key: *const c_uchar, len: usize) -> c_int;
    fn SSL_SESSION_set_cipher(session: *mut SSL_SESSION, cipher: *const SSL_CIPHER) -> c_int;
    fn SSL_SESSION_set_protocol_version(session: *mut SSL_SESSION, version: c_int) -> c_int;
}

pub(crate) struct PreSharedKey {
    pub identity: String,
    pub suite: Suite,
    pub bytes: Vec<u8>,
}

/// What OpenSSL's callbacks have learnt.
#[derive(Default)]
struct Learnt {
    offered: Vec<Identity>,
    client_secret: Option<TrafficSecret>,
    server_secret: Option<TrafficSecret>,
}

/// What the callbacks find at their `SSL`, which owns it.
struct Notes {
    key: Option<PreSharedKey>,
    learnt: Mutex<Learnt>,
}

impl Notes {
    fn of(ssl: &SslRef) -> &Self {
        let library = LIBRARY.as_ref().expect("an SSL is made of the library's context");
        ssl.ex_data(library.notes).expect("an SSL is given its notes when it is made")
    }

    fn learnt(&self) -> MutexGuard<'_, Learnt> {
        self.learnt.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Library {
    context: SslContext,
    notes: Index<Ssl, Notes>,
}

/// Its first use reads OpenSSL's config file.
static LIBRARY: LazyLock<Result<Library, &'static str>> = LazyLock::new(|| load().map_err(|errors| reason(&errors)));

fn load() -> Result<Library, ErrorStack> {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_min_proto_version(Some(SslVersion::TLS1_3))?;
    context.set_max_proto_version(Some(SslVersion::TLS1_3))?;
    // A ticket would outlast a change of the key, and would be a record that nobody after OpenSSL has counted.
    context.set_num_tickets(0)?;
    context.set_options(SslOptions::NO_TICKET);
    context.set_session_cache_mode(SslSessionCacheMode::OFF);
    context.set_keylog_callback(note_secret);
    // SAFETY: the builder owns a live context, and both callbacks have the signatures of OpenSSL's `ssl.h`.
    unsafe {
        SSL_CTX_set_psk_find_session_callback(context.as_ptr(), find_session);
        SSL_CTX_set_psk_use_session_callback(context.as_ptr(), use_session);
    }
    Ok(Library { context: context.build(), notes: Ssl::new_ex_index()? })
}

pub(crate) fn reason(errors: &ErrorStack) -> &'static str {
    errors.errors().iter().find_map(|error| error.reason()).unwrap_or(NO_REASON)
}

/// This callback is OpenSSL's only way to give out the traffic secrets. Nothing is logged.
fn note_secret(ssl: &SslRef, line: &str) {
    let secret = || TrafficSecret::new(&hex::decode(line.rsplit(' ').next()?).ok()?, 0);
    let mut learnt = Notes::of(ssl).learnt();
    match line.split(' ').next() {
        Some("CLIENT_TRAFFIC_SECRET_0") => learnt.client_secret = secret(),
        Some("SERVER_TRAFFIC_SECRET_0") => learnt.server_secret = secret(),
        _ => {}
    }
}

/// The caller owns what it gives. Null if memory has run out.
fn session_with(key: &PreSharedKey, ssl: &SslRef) -> *mut SSL_SESSION {
    let number = [0x13, key.suite.number()];
    // SAFETY: `ssl` is live, and a cipher's number has two bytes. The session is ours alone, is checked for null before
    // any use, and copies the key.
    unsafe {
        let cipher = SSL_CIPHER_find(ssl.as_ptr(), number.as_ptr());
        let session = SSL_SESSION_new();
        let is_whole = !session.is_null()
            && !cipher.is_null()
            && SSL_SESSION_set1_master_key(session, key.bytes.as_ptr(), key.bytes.len()) == 1
            && SSL_SESSION_set_cipher(session, cipher) == 1
            && SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1;
        if is_whole {
            return session;
        }
        SSL_SESSION_free(session);
    }
    ptr::null_mut()
}

/// A server is asked this for each identity in a ClientHello, until it gives a session.
unsafe extern "C" fn find_session(
    ssl: *mut SSL,
    identity: *const c_uchar,
    len: usize,
    out: *mut *mut SSL_SESSION,
) -> c_int {
    // SAFETY: OpenSSL passes the `SSL` that is in its handshake, and a place inside the ClientHello that it is reading.
    let (ssl, identity) = unsafe { (SslRef::from_ptr(ssl), slice::from_raw_parts(identity, len)) };
    let notes = Notes::of(ssl);
    let offered = &mut notes.learnt().offered;
    if offered.len() < MAX_IDENTITIES {
        offered.extend(Identity::parse(identity));
    }
    let key = notes.key.as_ref().filter(|key| key.identity.as_bytes() == identity);
    // SAFETY: `out` is OpenSSL's place for the answer, and it frees the session.
    unsafe { *out = key.map_or(ptr::null_mut(), |key| session_with(key, ssl)) };
    1
}

/// A client is asked this for each ClientHello. It offers one suite, so any hash that the server has chosen is its key's.
unsafe extern "C" fn use_session(
    ssl: *mut SSL,
    _hash: *const EVP_MD,
    identity: *mut *const c_uchar,
    len: *mut usize,
    out: *mut *mut SSL_SESSION,
) -> c_int {
    // SAFETY: OpenSSL passes the `SSL` that is in its handshake.
    let ssl = unsafe { SslRef::from_ptr(ssl) };
    let Some(key) = &Notes::of(ssl).key else { return 0 };
    let session = session_with(key, ssl);
    // SAFETY: these are OpenSSL's places for the answer. It frees the session, and the identity lives as long as the `SSL`.
    unsafe {
        *identity = key.identity.as_ptr();
        *len = key.identity.len();
        *out = session;
    }
    (!session.is_null()).into()
}

/// What stands for the socket.
#[derive(Default)]
struct Buffers {
    input: VecDeque<u8>,
    output: Vec<u8>,
}

impl Read for Buffers {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.input.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.input.read(into) }
    }
}

impl Write for Buffers {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// Its errors are OpenSSL's reasons.
pub(crate) struct Session(SslStream<Buffers>);

impl Session {
    /// Without a key it can only fail, and then says what the client has [offered](Self::offered).
    pub fn new(role: Role, key: Option<PreSharedKey>) -> Result<Self, &'static str> {
        let library = LIBRARY.as_ref().map_err(|&why| why)?;
        let make = || {
            let mut ssl = Ssl::new(&library.context)?;
            // OpenSSL chooses the suite before it asks for the key, which must have the suite's hash.
            if let Some(key) = &key {
                ssl.set_ciphersuites(key.suite.name())?;
            }
            ssl.set_ex_data(library.notes, Notes { key, learnt: Mutex::default() });
            match role {
                Role::Server => ssl.set_accept_state(),
                Role::Client => {
                    // It trusts nobody, so no certificate can stand in for the key.
                    ssl.set_verify(SslVerifyMode::PEER);
                    ssl.set_connect_state();
                }
            }
            SslStream::new(ssl, Buffers::default())
        };
        make().map(Self).map_err(|errors| reason(&errors))
    }

    /// Takes whole records. Gives the secrets once the handshake is over.
    pub fn advance(&mut self, input: &[u8]) -> Result<Option<Secrets>, &'static str> {
        self.0.get_mut().input.extend(input);
        match self.0.do_handshake() {
            Ok(()) if self.0.ssl().session_reused() => self.secrets().map(Some).ok_or("OpenSSL gave out no secrets"),
            Ok(()) => Err("the pre-shared key was not used"),
            Err(error) if error.code() == ErrorCode::WANT_READ => Ok(None),
            Err(error) => Err(error.ssl_error().map_or(NO_REASON, reason)),
        }
    }

    fn secrets(&self) -> Option<Secrets> {
        let ssl = self.0.ssl();
        let mut learnt = Notes::of(ssl).learnt();
        let client = learnt.client_secret.take()?;
        let server = learnt.server_secret.take()?;
        Some(if ssl.is_server() {
            Secrets { sending: server, receiving: client }
        } else {
            Secrets { sending: client, receiving: server }
        })
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0.get_mut().output)
    }

    /// Those of the client's identities that are NVMe's.
    pub fn offered(&self) -> Vec<Identity> {
        Notes::of(self.0.ssl()).learnt().offered.clone()
    }
}
