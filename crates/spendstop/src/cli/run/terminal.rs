//! The state and the title of the controlling terminal.

use std::io::{self, IsTerminal, Write};

use rustix::process::getpgrp;
use rustix::termios::{LocalModes, tcgetattr, tcgetpgrp};

pub fn open_terminal() -> Option<std::fs::File> {
    std::fs::File::open("/dev/tty").ok()
}

/// Returns whether this process belongs to the terminal's foreground process group.
pub fn is_in_foreground() -> bool {
    open_terminal().is_some_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Returns whether a program has taken the terminal out of canonical mode.
pub fn is_full_screen() -> bool {
    tcgetattr(io::stdin()).is_ok_and(|saved_modes| !saved_modes.local_modes.contains(LocalModes::ICANON))
}

/// Shows spend in the terminal title, which does not interfere with the program's output. Drop restores the title.
pub struct TerminalTitle {
    is_enabled: bool,
}

impl TerminalTitle {
    /// Saves the current title on the terminal's title stack.
    pub fn push() -> Self {
        let is_enabled = io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        let title = Self { is_enabled };
        title.write_sequence("\x1b[22;2t");
        title
    }

    pub fn set_text(&self, text: &str) {
        self.write_sequence(&format!("\x1b]2;spendstop: {text}\x07"));
    }

    fn write_sequence(&self, sequence: &str) {
        if self.is_enabled && is_in_foreground() {
            _ = io::stderr().write_all(sequence.as_bytes());
        }
    }
}

impl Drop for TerminalTitle {
    fn drop(&mut self) {
        self.write_sequence("\x1b[23;2t");
    }
}
