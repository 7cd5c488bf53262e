//! Tests for OpenAI's APIs, with the request and response formats of its SDK.

mod common;

use common::{parse_request, with_rewrite_options};
use serde_json::{Value, json};
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::setting::Patterns;
use spendstop_core::usage::CreatedObject;
use spendstop_protocol::{
    Api, CHAT, ParsedRequest, ProviderKind, RESPONSES, ResponseParser, RouteMatch, StreamParser, parse_buffered,
};

fn parse_post(path: &str, body: impl ToString) -> Result<ParsedRequest, Refusal> {
    ParsedRequest::new(RouteMatch::from_post_path(path).unwrap(), body.to_string().into())
}

fn parse_with_item(item: Value) -> ParsedRequest {
    parse_post("/v1/responses", json!({ "model": "m", "input": [item] })).unwrap()
}

fn create_parser(api: &'static dyn Api) -> Box<dyn ResponseParser> {
    with_rewrite_options(ProviderKind::OpenAi, 20, |options| {
        api.create_response_parser(&parse_request(api, r#"{"model":"m","messages":[]}"#).unwrap(), options)
    })
}

fn build_form(model: &str, extra_headers: &str) -> String {
    let build_part =
        |name, value| format!("--b\r\nContent-Disposition: form-data; name={name}{extra_headers}\r\n\r\n{value}\r\n");
    build_part("model", model) + &build_part("file", "audio") + "--b--\r\n"
}

#[test]
fn refuses_gif_and_svg_image_output() {
    let find_refusing_guard = |format| {
        let body = json!({ "model": "m", "prompt": "A cat", "output_format": format });
        parse_post("/v1/images/generations", body).err().map(|refusal| refusal.guard)
    };
    assert_eq!(["gif", "svg", "webp"].map(find_refusing_guard), [Some(Guard::Price), Some(Guard::Price), None]);
}

#[test]
fn parses_tools_in_configuration_update() {
    let parse_update = |tools| parse_with_item(json!({ "type": "configuration_update", "tools": tools }));
    let function_tool = json!({ "type": "function", "name": "f" });
    let search_tool = json!({ "type": "web_search" });
    for (tools, hosted_tool_count) in [
        (
            json!({ "add": [{ "definition": function_tool }, { "reference": { "type": "shell" } }], "remove": [search_tool] }),
            0,
        ),
        (json!({ "add": [{ "definition": search_tool }] }), 1),
        (json!({ "replace": [{ "reference": search_tool }] }), 1),
    ] {
        let request = parse_update(tools);
        assert_eq!(
            (request.hosted_tools.len(), request.stores_hosted_tools, request.unknown_fields.len()),
            (hosted_tool_count, hosted_tool_count > 0, 0)
        );
    }
    let allowed_tools: Patterns = serde_json::from_value(json!(["g"])).unwrap();
    let refusal =
        parse_update(json!({ "add": [{ "definition": function_tool }] })).retain_tools(&allowed_tools).unwrap_err();
    assert_eq!(refusal.guard, Guard::Handoff);
}

#[test]
fn refuses_to_store_hosted_tool_in_conversation() {
    let item = json!({ "type": "additional_tools", "tools": [{ "type": "web_search" }] });
    let refusal =
        parse_post("/v1/responses", json!({ "model": "m", "conversation": "c", "input": [item] })).unwrap_err();
    assert_eq!(refusal.guard, Guard::HostedTools);
}

#[test]
fn recognizes_fields_that_cannot_raise_cost() {
    let options = json!({ "completion_window": "2h", "continuation_id": "c" });
    for (path, body) in [
        ("/v1/responses", json!({ "model": "m", "background": true, "background_options": options })),
        ("/v1/conversations", json!({ "safety_identifier": "ann" })),
    ] {
        assert_eq!(parse_post(path, body).map(|request| request.unknown_fields), Ok(Vec::new()));
    }
}

#[test]
fn empty_safety_identifier_does_not_override_user() {
    for fields in [r#""user":"ann","safety_identifier":"""#, r#""safety_identifier":"","user":"ann""#] {
        assert_eq!(parse_post("/v1/responses", format!(r#"{{"model":"m",{fields}}}"#)).unwrap().user.unwrap(), "ann");
    }
}

#[test]
fn input_limit_counts_program_output_but_not_generated_image() {
    let is_within_limit = |item_type| {
        parse_with_item(json!({ "result": "iVBOR".repeat(1000), "type": item_type })).is_within_token_limit(100)
    };
    assert_eq!(["image_generation_call", "program_output"].map(is_within_limit), [true, false]);
}

#[test]
fn rewrites_transcription_model_to_match_path() {
    let request = parse_post("/openai/deployments/prod/audio/transcriptions", build_form("whisper-1", "")).unwrap();
    let sent_body = with_rewrite_options(ProviderKind::Azure, 0, |options| {
        request.route_match.api.rewrite_request(&request, options).body.concat()
    });
    assert_eq!((&*request.model, sent_body), ("prod", build_form("prod", "").into_bytes()));
}

#[test]
fn form_accepts_only_identity_transfer_encodings() {
    let is_accepted = |encoding| {
        parse_post("/v1/audio/transcriptions", build_form("m", &format!("\r\nContent-Transfer-Encoding: {encoding}")))
            .is_ok()
    };
    assert_eq!(["binary", "8bit", "base64", "quoted-printable"].map(is_accepted), [true, true, false, false]);
}

#[test]
fn records_container_of_hosted_shell() {
    let item = json!({ "type": "shell_call", "environment": { "type": "container_reference", "container_id": "c1" } });
    let created_objects =
        parse_buffered(create_parser(RESPONSES), &json!({ "output": [item] }).to_string().into()).usage.created_objects;
    assert_eq!(created_objects, [CreatedObject::Object("c1".into())]);
}

#[test]
fn responses_keep_alive_is_a_comment_until_response_created() {
    let mut stream = StreamParser::new(create_parser(RESPONSES), 20, 16);
    let mut initial_keep_alive = Vec::new();
    let mut later_keep_alive = Vec::new();
    stream.write_keep_alive(&mut initial_keep_alive);
    stream.feed(b"data: {\"type\":\"response.created\",\"response\":{\"id\":\"r\"}}\n\n", &mut Vec::new());
    stream.write_keep_alive(&mut later_keep_alive);
    assert!(initial_keep_alive.starts_with(b":") && later_keep_alive.starts_with(b"event: keepalive"));
}

#[test]
fn detects_responses_stream_error_without_type() {
    let mut stream = StreamParser::new(create_parser(RESPONSES), 20, 16);
    stream.feed(b"data: {\"error\":{\"message\":\"Overloaded\"}}\n\n", &mut Vec::new());
    assert!(stream.has_upstream_error());
}

#[test]
fn withholds_malformed_data_only_if_it_has_logprobs() {
    for api in [CHAT, RESPONSES] {
        for (logprobs, is_withheld) in [(r#"[{"logprob": -0.5}]"#, true), ("null", false), ("[]", false)] {
            let data = format!(r#"{{"broken":?,"logprobs":{logprobs}}}"#);
            let event = format!("data: {data}\n\n");
            let mut relayed_events = Vec::new();
            StreamParser::new(create_parser(api), 20, 16).feed(event.as_bytes(), &mut relayed_events);
            // The second body is a stream that was sent without the content type of one.
            let [buffered_body, mislabeled_body] =
                [data, event].map(|body| parse_buffered(create_parser(api), &body.into()).body.concat());
            for sent_body in
                [relayed_events, buffered_body, mislabeled_body].map(|body| String::from_utf8(body).unwrap())
            {
                assert_eq!(
                    [sent_body.contains("\"error\""), sent_body.contains(logprobs) && sent_body.contains('?')],
                    [is_withheld, !is_withheld]
                );
            }
        }
    }
}
