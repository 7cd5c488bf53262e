//! Reads the log and applies limits on one thread, runs the detectors on another, and shows a progress bar.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc;
use std::{mem, thread};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use spendstop_core::window::Millis;
use spendstop_gateway::settings::Settings;

use super::alert::Alert;
use super::calls::CallerResolver;
use super::detectors::{BurstResult, Detectors};
use super::line::LogLine;
use super::reorder_buffer::ReorderBuffer;
use super::timeline::{Burst, Timeline};

/// Twice the maximum request size of the presets. It bounds memory use for a file that has no line breaks.
const MAX_LINE_BYTES: u64 = 64 << 20;
const BATCH_SIZE: usize = 1024;

/// A call log from a file or standard input.
pub struct LogReader<'a> {
    name: String,
    source: Box<dyn Read + Send>,
    progress_bar: ProgressBar,
    caller_resolver: CallerResolver<'a>,
}

impl<'a> LogReader<'a> {
    pub fn open(path: &Path, settings: &'a Settings, default_policy: &'a str) -> Result<Self> {
        let caller_resolver = CallerResolver::new(settings, default_policy)?;
        let (name, source, size_bytes): (_, Box<dyn Read + Send>, _) = if path == Path::new("-") {
            ("standard input".to_owned(), Box::new(io::stdin()), 0)
        } else {
            let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            let size_bytes = file.metadata()?.len();
            (path.display().to_string(), Box::new(file), size_bytes)
        };
        let template =
            if size_bytes > 0 { "{wide_bar} {bytes} of {total_bytes}, {eta} left" } else { "{spinner} {bytes}" };
        // The progress bar is drawn only on a terminal.
        let progress_bar = ProgressBar::new(size_bytes).with_style(ProgressStyle::with_template(template)?);
        Ok(Self { name, source, progress_bar: progress_bar.with_finish(ProgressFinish::AndClear), caller_resolver })
    }

    pub fn progress_bar(&self) -> ProgressBar {
        self.progress_bar.clone()
    }

    /// Passes all calls in time order to `admit_burst`, which returns the admitted count, and then to the detectors.
    /// The calls of one line are split into bursts of at most `burst_interval_ms`.
    pub fn replay_calls(
        self,
        burst_interval_ms: Millis,
        mut admit_burst: impl FnMut(&Burst) -> u64 + Send,
        mut on_alert: impl FnMut(Alert) -> io::Result<()>,
    ) -> Result<()> {
        let mut detectors = Detectors::default();
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(4);
            let reader_thread = scope.spawn(move || {
                let mut batch = Vec::with_capacity(BATCH_SIZE);
                self.read_lines(Timeline::new(burst_interval_ms), |burst| {
                    batch.push(BurstResult::new(burst, admit_burst(burst)));
                    if batch.len() == BATCH_SIZE {
                        sender.send(mem::replace(&mut batch, Vec::with_capacity(BATCH_SIZE)))?;
                    }
                    Ok(())
                })?;
                anyhow::Ok(sender.send(batch)?)
            });
            receiver
                .into_iter()
                .flatten()
                .try_for_each(|burst_result| detectors.record_burst(&burst_result).try_for_each(&mut on_alert))?;
            reader_thread.join().map_err(|_| anyhow!("the log reader thread panicked"))?
        })?;
        Ok(detectors.finish().try_for_each(on_alert)?)
    }

    fn read_lines(mut self, mut timeline: Timeline, mut on_burst: impl FnMut(&Burst) -> Result<()>) -> Result<()> {
        let mut source = BufReader::with_capacity(1 << 16, self.progress_bar.wrap_read(self.source));
        let mut line_bytes = Vec::new();
        let mut reorder_buffer = ReorderBuffer::default();
        for line_number in 1_u64.. {
            line_bytes.clear();
            let read_result = source.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line_bytes);
            if read_result.with_context(|| format!("cannot read {}", self.name))? == 0 {
                break;
            }
            let mut process_line = || match decode_line(&line_bytes)? {
                "" => Ok(None),
                text => {
                    reorder_buffer.push_and_pop_earliest(self.caller_resolver.resolve_line(&LogLine::parse(text)?)?)
                }
            };
            if let Some(group) = process_line().with_context(|| format!("{}, line {line_number}", self.name))? {
                timeline.add_group(group, &mut on_burst)?;
            }
        }
        reorder_buffer.into_remaining().try_for_each(|group| timeline.add_group(group, &mut on_burst))?;
        self.progress_bar.finish_and_clear();
        timeline.finish(&mut on_burst)
    }
}

fn decode_line(line_bytes: &[u8]) -> Result<&str> {
    match str::from_utf8(line_bytes) {
        _ if line_bytes.len() as u64 == MAX_LINE_BYTES => bail!("the line is longer than {} MiB", MAX_LINE_BYTES >> 20),
        // Concatenated files can have a byte order mark at the start of any line.
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').trim()),
        Err(_) => bail!("the line is not UTF-8 text; decompress or convert the file first"),
    }
}
