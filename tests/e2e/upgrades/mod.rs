//! `tiderace upgrade`. Kernel hosts, RDMA and systemd are in the lab.

mod carried;
mod failures;
mod fixture;
mod kills;
mod repeated;
mod set_aside;

use crate::support::{Home, Server, with_nvme};

/// One volume over iSCSI and NVMe/TCP.
fn serve(volume: &str) -> Server {
    Server::installed(&Home::new(), &with_nvme(volume))
}

/// Writes the script `impostor`, which says that it reads these formats, gives these answers, and keeps all that it is
/// sent in the file `sent`.
fn impostor(home: &Home, formats: &str, answers: &[&str]) {
    let hello = format!(r#"{{"version":"9.0","pid":'$$',"formats":{formats}}}"#);
    // Each is padded to 64 bytes, so that all have one header.
    let say = |message: &str| format!(r"printf '\100\0\0\0\0\0\0\0%-64s' '{message}' >&0") + "\n";
    let messages = String::from_iter([hello.as_str()].iter().chain(answers).copied().map(say));
    home.write_script("impostor", &format!("exec 3>sent\n{messages}exec cat >&3"));
}
