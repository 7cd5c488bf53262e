//! In-place edits of a JSON body. All other bytes are unchanged, so prompt caches still hit.

use std::fmt::Display;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::codec::json::{Object, Span};

/// An edited body, as slices of the original interleaved with the replacements. The original is not copied.
pub type SplicedBody = SmallVec<Bytes, 4>;

/// Replacements of spans that do not overlap.
#[derive(Debug, Default)]
pub struct Splice(SmallVec<(Span, Bytes), 4>);

/// Changes to the members of one object.
#[derive(Debug, Default)]
pub struct MemberChanges<'a>(SmallVec<(&'a str, Change), 8>);

#[derive(Debug)]
enum Change {
    Set(String),
    Remove,
    /// Keeps the value, and rewrites the key in its canonical form.
    NormalizeKey,
}

impl<'a> MemberChanges<'a> {
    pub fn normalize_key(&mut self, name: &'a str) {
        self.0.push((name, Change::NormalizeKey));
    }

    /// Removes the `Set` changes, and formats them as a new object.
    pub fn take_object(&mut self) -> String {
        format!("{{{}}}", self.take_additions(false))
    }

    fn take_additions(&mut self, mut needs_separator: bool) -> String {
        let mut new_members = String::new();
        for (name, change) in self.0.drain(..) {
            if let Change::Set(value) = change {
                new_members.extend([
                    if std::mem::replace(&mut needs_separator, true) { ",\"" } else { "\"" },
                    name,
                    "\":",
                    &value,
                ]);
            }
        }
        new_members
    }

    /// `value` must format as JSON.
    pub fn set(&mut self, name: &'a str, value: impl Display) -> &mut Self {
        self.0.push((name, Change::Set(value.to_string())));
        self
    }

    pub fn remove(&mut self, name: &'a str) -> &mut Self {
        self.0.push((name, Change::Remove));
        self
    }
}

impl Splice {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn replace(&mut self, span: Span, json: impl Into<Bytes>) {
        self.0.push((span, json.into()));
    }

    /// Sets members in place, adds new ones at the end, and removes members with their commas.
    pub fn edit_object(&mut self, body: &[u8], object: &Object, changes: &mut MemberChanges) {
        let mut previous_end = object.content_start;
        let mut has_kept_member = false;
        for member in &object.members {
            let change_index = changes.0.iter().position(|(name, _)| member.has_key(body, name));
            let change = change_index.map(|change_index| match changes.0[change_index] {
                // A removal stays in the list, because a response can repeat the key.
                (name, Change::Remove) => (name, Change::Remove),
                _ => changes.0.remove(change_index),
            });
            if let Some((_, Change::Remove)) = change {
                self.replace(previous_end..member.value.end, "");
            } else if !std::mem::replace(&mut has_kept_member, true) && previous_end != object.content_start {
                self.replace(previous_end..member.key.start - 1, "");
            }
            // A changed member gets the canonical key, which every server recognizes.
            if let Some((name, Change::Set(_) | Change::NormalizeKey)) = change
                && body[member.key.clone()] != *name.as_bytes()
            {
                self.replace(member.key.clone(), name.to_owned());
            }
            if let Some((_, Change::Set(value))) = change
                && body[member.value.clone()] != *value.as_bytes()
            {
                self.replace(member.value.clone(), value);
            }
            previous_end = member.value.end;
        }
        let new_members = changes.take_additions(has_kept_member);
        if !new_members.is_empty() {
            self.replace(previous_end..previous_end, new_members);
        }
    }

    pub fn apply(mut self, body: &Bytes) -> SplicedBody {
        self.0.sort_by_key(|(span, _)| (span.start, span.end));
        let mut chunks = SplicedBody::new();
        let mut offset = 0;
        for (span, json) in self.0 {
            chunks.extend([body.slice(offset..span.start), json].into_iter().filter(|chunk| !chunk.is_empty()));
            offset = span.end;
        }
        chunks.push(body.slice(offset..));
        chunks
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Map, Value};

    use super::*;

    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn spliced_body_equals_edited_tree(
            presence_flags in prop::array::uniform5(any::<bool>()),
            actions in prop::array::uniform5(0..3),
            is_pretty in any::<bool>(),
        ) {
            let names = NAMES.iter().zip(presence_flags).filter(|(_, is_present)| *is_present);
            let mut tree: Map<_, _> = names.map(|(name, _)| (name.to_string(), Value::from(vec![1, 2]))).collect();
            let json = if is_pretty { serde_json::to_vec_pretty(&tree) } else { serde_json::to_vec(&tree) };
            let body = Bytes::from(json.unwrap());
            let mut splice = Splice::default();
            let mut changes = MemberChanges::default();
            for (name, action) in NAMES.into_iter().zip(actions) {
                match action {
                    0 => _ = (changes.remove(name), tree.remove(name)),
                    1 => _ = (changes.set(name, 7), tree.insert(name.into(), 7.into())),
                    _ => {}
                }
            }
            splice.edit_object(&body, &Object::from_span(&body, &(0..body.len())).unwrap(), &mut changes);
            prop_assert_eq!(serde_json::from_slice::<Map<_, _>>(&splice.apply(&body).concat()).unwrap(), tree);
        }
    }
}
