//! Makes a command's call to a running target, and puts the answer in words.

use std::os::fd::AsFd;

use serde_json::{Value, json};
use tiderace_config::text::{printable, printable_path};
use tiderace_config::{self as config, files};
use tiderace_engine::manage::GENERATION_COMMENT;
use tiderace_engine::status::AtMost;

use super::progress::await_job;
use super::{About, Question};
use crate::serve::Error;
use crate::status::items;
use crate::{paths, rpc, status};

/// Gives what to print.
pub fn ask(question: &Question) -> Result<String, Error> {
    let (talk, object, (verb, mut params)) = match question {
        Question::Status { all, talk } => {
            let at_most = (!all && !talk.json).then_some(AtMost::SUMMARY);
            (talk, "status", ("", json!({ "at_most": at_most })))
        }
        Question::Apply { file, change, talk } => {
            let folder = std::path::absolute(file)?.parent().map(|folder| folder.to_string_lossy().into_owned());
            (talk, "config", ("apply", change.with(json!({ "text": config::read_text(file)?, "folder": folder }))))
        }
        Question::Upgrade { program, force, talk } => {
            let program = program.as_ref().map(std::path::absolute).transpose()?;
            (talk, "upgrade", ("", json!({ "program": serde_json::to_value(program)?, "force": force })))
        }
        Question::Config(About { talk, .. }) => (talk, "config", ("show", json!({}))),
        Question::Volume(About { command, talk }) => (talk, "volume", command.call()?),
        Question::Pool(About { command, talk }) => (talk, "pool", command.call()?),
        Question::Snapshot(About { command, talk }) => (talk, "snapshot", command.call()),
        Question::Job(About { command, talk }) => (talk, "job", command.call()),
        Question::Lun(About { command, talk }) => (talk, "lun", command.call()),
        Question::Target(About { command, talk }) => (talk, "target", command.call()?),
        Question::Port(About { command, talk }) => (talk, "port", command.call()),
        Question::Gateway(About { command, talk }) => (talk, "gateway", command.call()),
        Question::Host(About { command, talk }) => (talk, "host", command.call()?),
        Question::Connection(About { command, talk }) => (talk, "connection", command.call()),
        Question::LogLevel { level, talk } => (talk, "log", ("level", json!({ "level": level.map(|it| it.as_str()) }))),
    };
    let socket = paths::socket(talk.socket.socket.clone());
    let is_dry = params["dry_run"] == true;
    let method = if verb.is_empty() { object.into() } else { format!("{object}.{verb}") };
    let answer = if method == "job.wait" {
        await_job(&socket, &params["id"])
    } else if method == "upgrade" {
        rpc::call_patiently(&socket, &method, Some(params))
    } else if params["no_wait"] == false {
        // The wait is done here, where it can be shown.
        params["no_wait"] = true.into();
        let started = rpc::call_to_change(&socket, &method, params);
        started.and_then(|started| await_job(&socket, &started["job"])).map(|mut job| job["result"].take())
    } else if params.get("dry_run").is_some() || object == "snapshot" {
        rpc::call_to_change(&socket, &method, params)
    } else {
        rpc::call(&socket, &method, Some(params))
    };
    let answer = answer.map_err(|error| match (question, error.to_string()) {
        (Question::Apply { file, .. }, error) if error.starts_with("line ") => {
            format!("{}, {error}", printable_path(file))
        }
        // The text that the line is in was never saved.
        (_, error) if error.starts_with("line ") => {
            error.split_once(": ").map_or(error.clone(), |(_, rest)| rest.into())
        }
        (_, error) => error,
    })?;
    if let Question::Config(_) = question {
        prepare_to_print(answer["text"].as_str().unwrap_or(""))?;
    }
    Ok(match (object, verb) {
        _ if talk.json => format!("{answer:#}\n"),
        ("status", _) => status::render(&answer),
        ("upgrade", _) => upgraded(&answer),
        ("job", "wait") => result(&answer["result"], false),
        ("job", "cancel") => cancelled(&answer),
        ("snapshot", "remove") => removed(&answer),
        ("snapshot", "list") => {
            status::table(items(&answer), status::columns("snapshots"))
                + &unlisted(&rpc::call(&socket, "pool.list", None)?)
        }
        (_, "list") => status::table(items(&answer), status::columns(&format!("{object}s"))),
        ("volume", "reopen") => format!("Volume {} is being opened afresh.\n", text(&answer["name"])),
        ("connection", "show") => status::render_connection(&answer),
        ("connection", _) => format!("Connection {} is closing.\n", answer["id"]),
        ("config", "show") => {
            let pending = String::from_iter(
                items(&answer["needs_restart"])
                    .iter()
                    .map(|it| format!("; waits for `tiderace upgrade`: {}", text(it))),
            );
            format!("{GENERATION_COMMENT}{}{pending}\n{}", answer["generation"], answer["text"].as_str().unwrap_or(""))
        }
        ("log", _) => text(&answer["level"]) + "\n",
        _ => result(&answer, is_dry),
    })
}

/// If a config has a secret, and standard output is a file, leaves that file to its owner.
pub fn prepare_to_print(config: &str) -> Result<(), Error> {
    if !config::holds_secret(config) {
        return Ok(());
    }
    let output = std::io::stdout().as_fd().try_clone_to_owned();
    output.and_then(|output| files::make_private(&output.into())).map_err(|error| {
        format!("this config has a secret, and others can read the output file ({error}); write to a new file").into()
    })
}

fn text(value: &Value) -> String {
    printable(value.as_str().unwrap_or("")).into_owned()
}

fn notes(result: &Value) -> String {
    items(&result["notes"]).iter().map(|note| format!("note: {}\n", text(note))).collect()
}

/// Of a change or a job, or the id of a job that runs.
fn result(result: &Value, is_dry: bool) -> String {
    if let Some(id) = result.get("job") {
        format!("{id}\n")
    } else if let Some(ranges) = result.get("ranges") {
        status::table(items(ranges), &[("OFFSET", "/offset"), ("LENGTH", "/length")])
    } else if let Some(snapshots) = result.get("snapshots") {
        status::table(items(snapshots), status::columns("snapshots")) + &notes(result)
    } else {
        plan(result, is_dry)
    }
}

fn unlisted(pools: &Value) -> String {
    let note =
        |pool: &Value| format!("note: pool {} is offline, so its snapshots are not listed\n", text(&pool["name"]));
    items(pools).iter().filter(|pool| pool["state"] != "online").map(note).collect()
}

fn removed(result: &Value) -> String {
    let lines = items(&result["snapshots"]).iter().map(|it| format!("Removed snapshot {}.\n", text(&it["name"])));
    lines.chain([notes(result)]).collect()
}

fn upgraded(result: &Value) -> String {
    let [version, from_version, program] = ["version", "from_version", "program"].map(|name| text(&result[name]));
    format!(
        "{}Upgraded from version {from_version} to {version} ({program}, process {}): {}.\n",
        notes(result),
        result["pid"],
        status::describe_pause(result)
    )
}

fn cancelled(job: &Value) -> String {
    let outcome = match job["state"].as_str() {
        Some("cancelled") => "has been cancelled",
        Some("running") => "is being cancelled, unless it is at its last step; see `tiderace job list`",
        Some("done") => "is done, so there was nothing to cancel",
        _ => "has failed, so there was nothing to cancel",
    };
    format!("Job {} {outcome}.\n", job["id"])
}

fn plan(outcome: &Value, is_dry: bool) -> String {
    let step = |step: &Value| {
        let mark = match (step["needs_force"].as_str(), step["needs_restart"] == true) {
            (Some(loss), _) if is_dry => format!("  [needs --force: {}]", printable(loss)),
            (_, true) => "  [needs `tiderace upgrade`]".into(),
            _ => String::new(),
        };
        format!("{} {}{mark}\n", text(&step["action"]), text(&step["text"]))
    };
    let needs_upgrade = items(&outcome["steps"]).iter().any(|step| step["needs_restart"] == true);
    let end = match (outcome["changed"] == true, is_dry) {
        (false, _) => "Nothing to change",
        (true, true) => "Nothing was changed, as this is a dry run",
        (true, false) if needs_upgrade => "Saved, and applied but for what needs `tiderace upgrade`",
        (true, false) => "Saved and applied",
    };
    items(&outcome["steps"])
        .iter()
        .map(step)
        .chain([notes(outcome)])
        .chain([format!("{end}; generation {} is in force.\n", outcome["generation"])])
        .collect()
}
