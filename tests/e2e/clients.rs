//! Other people's initiators: libiscsi's tools and QEMU.

use crate::support::process::{finish, tool};
use crate::support::{ANY_PORT, FILE, Home, MIB, Random, Server, TARGET, assert_same, one_disk};

fn default_disk() -> Server {
    let home = Home::new();
    Server::spawn(&home, home.serve(&["--listen", ANY_PORT]))
}

#[test]
fn libiscsi_tools_find_and_describe_the_default_disk() {
    let server = default_disk();
    let listing = finish(tool("iscsi-ls").args(["-s", &format!("iscsi://{}", server.address)])).success();
    assert!(listing.contains(&format!("Target:{TARGET} Portal:{}", server.address)), "{listing}");
    assert!(listing.contains("Type:DIRECT_ACCESS (Size:255M)"), "{listing}");

    let inquiry = finish(tool("iscsi-inq").arg(server.disk_url())).success();
    assert!(inquiry.contains("Peripheral Device Type:DIRECT_ACCESS"), "{inquiry}");
    let identifiers = finish(tool("iscsi-inq").args(["-e", "1", "-c", "131", &server.disk_url()])).success();
    assert!(identifiers.contains("NAA"), "{identifiers}");

    let capacity = finish(tool("iscsi-readcapacity16").args(["-s", &server.disk_url()])).success();
    assert_eq!(capacity.trim(), (256 * MIB).to_string());
}

/// Returns the image. Its hole lands on older data, which QEMU then has to zero.
fn convert_and_compare(server: &Server) -> Vec<u8> {
    let url = server.disk_url();
    let mut image = Random::new(1).bytes(24 * MIB);
    for pass in 0..2 {
        image[5 * MIB..][..pass * (9 * MIB + 512)].fill(0);
        let path = server.home.write("image.raw", &image);
        finish(tool("qemu-img").args(["convert", "-n", "-W", "-f", "raw", "-O", "raw"]).arg(&path).arg(&url)).success();
        finish(tool("qemu-img").args(["compare", "-f", "raw", "-F", "raw"]).arg(&path).arg(&url)).success();
    }
    image
}

#[test]
fn qemu_img_converts_onto_a_ram_volume_and_compares() {
    convert_and_compare(&default_disk());
}

#[test]
fn qemu_img_converts_onto_a_file_volume_and_compares() {
    let server = Server::start(&one_disk(FILE));
    let image = convert_and_compare(&server);
    assert_same(&server.home.read("disk.img")[..image.len()], &image);
}
