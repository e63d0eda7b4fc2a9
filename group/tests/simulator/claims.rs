//! Races for one volume that need so many things to coincide that they are scripted.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::{Expected, Holder, Rados, Record, load, release};

use crate::client::Client;
use crate::cluster::address;
use crate::ledger::{BLOCKS, Data, Tenure};
use crate::simulation::Simulation;
use crate::world::{Shape, World, record_object};

fn play(script: impl AsyncFnOnce(Rc<World>) + 'static) {
    let simulation = Simulation::new(0, Shape { gateways: 0, volumes: 1, osds: 8, idle: Duration::ZERO });
    let world = simulation.world.clone();
    let has_ended = Rc::new(Cell::new(false));
    let shared = has_ended.clone();
    simulation.world.scheduler.spawn(None, async move {
        script(world).await;
        shared.set(true);
    });
    simulation.run_for(Duration::from_secs(60));
    assert!(has_ended.get());
}

fn holder(client: &Client) -> Holder {
    let name = address(client.id);
    Holder { client: name.clone(), client_id: client.id as u64, seat: name.clone(), machine: name, membership: None }
}

async fn seize(client: &Client) -> Tenure {
    client.claim(0, &holder(client), |_| true).await.unwrap().unwrap()
}

/// The second holder fences the first, and releases the volume unused. So the third finds nobody to blocklist, and only
/// the newest map makes the OSDs that it uses refuse the first.
#[test]
fn a_holder_is_safe_from_one_that_another_has_fenced() {
    play(async move |world| {
        let first_link = Rc::default();
        let first = Client::connect(&world, &first_link);
        let [second, third] = [(); 2].map(|()| Client::connect(&world, &Rc::default()));
        let write_all = |client: &Client, tenure: Tenure| -> [_; BLOCKS] {
            std::array::from_fn(|block| client.submit(tenure, block, Some(Data { tenure: tenure.version, serial: 1 })))
        };

        let tenure = seize(&first).await;
        first_link.set(world.now() + Duration::from_millis(100));
        let late_writes = write_all(&first, tenure);
        seize(&second).await;
        release(&second, &record_object(0), &address(second.id)).await.unwrap();
        let tenure = seize(&third).await;

        for write in write_all(&third, tenure) {
            write.await.unwrap();
        }
        for write in late_writes {
            write.await.unwrap_err();
        }
    });
}

#[test]
fn a_claim_that_has_timed_out_cannot_land_after_its_release() {
    play(async |world| {
        let client = Client::connect(&world, &Rc::default());
        let object = record_object(0);
        let loaded = load::<Record>(&client, &object).await.unwrap().unwrap();
        release(&client, &object, &address(client.id)).await.unwrap();
        let late_claim = client.write(&object, "value", b"", Expected::Version(loaded.version));
        assert_eq!(late_claim.await, Ok(None));
    });
}
