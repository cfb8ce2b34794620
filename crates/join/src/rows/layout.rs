//! Where a table's fields lie in its rows.

use std::marker::PhantomData;
use std::ops::Range;

use arrow_schema::{DataType, Field, Schema};

use super::Row;
use super::codec::Codec;
use crate::{Error, Result, TextKeys, widen};

const WORD: usize = 8;
const END: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Key,
    /// Whether a key is null, where nulls match.
    NullFlag,
    Payload,
}

/// A field as it is asked for.
pub(crate) struct Request {
    pub column: usize,
    pub data_type: DataType,
    pub role: Role,
    /// For a text key whose spelling is changed.
    pub respelled: Option<TextKeys>,
    is_nullable: bool,
}

pub(crate) struct Slot {
    pub request: Request,
    pub codec: Codec,
    pub at: usize,
    /// For a variable field, where the one before it has its end.
    pub after: Option<usize>,
    /// The byte and the bit that are set for a null.
    pub null: Option<(usize, u8)>,
}

pub(crate) struct Layout {
    /// The keys come first.
    pub slots: Vec<Slot>,
    pub is_exact: bool,
    pub fixed_len: usize,
    pub(super) null_bytes: Range<usize>,
    /// Where the fixed part of the keys ends.
    key_len: usize,
    /// Where the last variable key, and the last variable field, have their ends.
    last_ends: [Option<usize>; 2],
}

#[derive(Default)]
pub(crate) struct LayoutBuilder {
    requests: Vec<Request>,
    text_keys: TextKeys,
}

impl LayoutBuilder {
    pub fn new(text_keys: TextKeys) -> Self {
        Self { requests: Vec::new(), text_keys }
    }

    /// Keys must come before all else.
    pub fn add_key(
        &mut self,
        column: usize,
        field: &Field,
        data_type: &DataType,
        flags_nulls: bool,
    ) -> Result<()> {
        let (data_type, is_nullable) = (widen::plain(data_type).clone(), field.is_nullable());
        if data_type.is_nested() || matches!(data_type, DataType::RunEndEncoded(..)) {
            return Err(Error::Invalid(format!(
                "{} ({data_type}) is nested, and cannot be a key",
                field.name()
            )));
        }
        let is_parsed = field.data_type().is_string() && !data_type.is_string();
        let respelled = Some(self.text_keys).filter(|&rule| rule != TextKeys::Exact && data_type.is_string());
        let respelled = respelled.or(is_parsed.then_some(TextKeys::Trimmed));
        self.requests.push(Request { column, data_type, role: Role::Key, respelled, is_nullable });
        self.requests.extend(flags_nulls.then_some(Request {
            column,
            data_type: DataType::Boolean,
            role: Role::NullFlag,
            respelled: None,
            is_nullable: false,
        }));
        Ok(())
    }

    /// Returns the field that has the column's values. That is a key if it can be, which it cannot if equal keys are made alike, as -0 and 0 are.
    pub fn add_payload(&mut self, column: usize, field: &Field, data_type: &DataType) -> usize {
        let is_dictionary = matches!(field.data_type(), DataType::Dictionary(..));
        let data_type = widen::plain(data_type).clone();
        let is_same = |key: &Request| {
            (key.role, key.column, &key.data_type) == (Role::Key, column, &data_type)
                && !data_type.is_floating()
                && key.respelled.is_none()
        };
        self.requests
            .iter()
            .position(is_same)
            .filter(|_| !is_dictionary || field.is_nullable())
            .unwrap_or_else(|| {
                // The values of a dictionary may be null even where its field is not.
                self.requests.push(Request {
                    column,
                    data_type,
                    role: Role::Payload,
                    respelled: None,
                    is_nullable: field.is_nullable() || is_dictionary,
                });
                self.requests.len() - 1
            })
    }

    /// Adds all columns as payloads, and returns their fields as those of a left side.
    pub fn add_all(&mut self, schema: &Schema) -> Vec<[Option<usize>; 2]> {
        let columns = schema.fields().iter().enumerate();
        columns
            .map(|(column, field)| [Some(self.add_payload(column, field, field.data_type())), None])
            .collect()
    }

    pub fn finish(self) -> Result<Layout> {
        let mut slots = Vec::new();
        for request in self.requests {
            let codec = Codec::new(&request.data_type).map_err(|_| {
                Error::Invalid(format!("columns of type {} are not supported", request.data_type))
            })?;
            slots.push(Slot { request, codec, at: 0, after: None, null: None });
        }
        let keys = slots.iter().take_while(|slot| slot.request.role != Role::Payload).count();
        let is_exact = slots[..keys]
            .iter()
            .map(|slot| slot.codec.width())
            .sum::<Option<usize>>()
            .is_some_and(|len| len <= WORD);
        let (mut len, mut key_len, mut last_ends) = (if is_exact { 0 } else { WORD }, WORD, [None; 2]);
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.at = if index < keys { len } else { len.max(WORD) };
            len = slot.at + slot.codec.width().unwrap_or(END);
            if slot.codec.width().is_none() {
                slot.after = last_ends[1].replace(slot.at);
            }
            if index < keys {
                (key_len, last_ends[0]) = (len.max(WORD), last_ends[1]);
            }
        }
        let mut null_bytes = len.max(WORD)..len.max(WORD);
        for (bit, slot) in slots.iter_mut().filter(|slot| slot.request.is_nullable).enumerate() {
            slot.null = Some((null_bytes.start + bit / 8, 1 << (bit % 8)));
            null_bytes.end = null_bytes.start + bit / 8 + 1;
        }
        Ok(Layout { slots, is_exact, fixed_len: null_bytes.end, null_bytes, key_len, last_ends })
    }
}

impl Layout {
    /// With their flags for nulls.
    pub fn keys(&self) -> &[Slot] {
        &self.slots[..self.slots.partition_point(|slot| slot.request.role != Role::Payload)]
    }

    /// Whether a null in a field keeps its row from matching.
    pub fn must_be_valid(&self, Slot { request, .. }: &Slot) -> bool {
        let is_its_flag =
            |flag: &Slot| (flag.request.role, flag.request.column) == (Role::NullFlag, request.column);
        request.role == Role::Key && !self.keys().iter().any(is_its_flag)
    }

    /// Where a variable field ends in a row. With `None`, where the first begins.
    #[inline(always)]
    pub(super) fn end(&self, row: Row, at: Option<usize>) -> usize {
        self.fixed_len + at.map_or(0, |at| row.read::<u32>(at) as usize)
    }

    pub fn bytes_of<'a>(&self, row: Row<'a>) -> &'a [u8] {
        row.bytes(0..self.end(row, self.last_ends[1]))
    }

    /// The rows that some rank has packed with this layout.
    pub fn rows<'a>(&self, bytes: &'a [u8]) -> Rows<'a> {
        Rows { bytes, fixed_len: self.fixed_len, last_end: self.last_ends[1] }
    }

    pub fn has_variable_fields(&self) -> bool {
        self.last_ends[1].is_some()
    }

    pub fn count(&self, bytes: &[u8]) -> usize {
        if self.has_variable_fields() { self.rows(bytes).count() } else { bytes.len() / self.fixed_len }
    }

    /// Whether a row has the keys of one in another layout, with the same types of keys.
    #[inline(always)]
    pub fn has_keys_of(&self, row: Row, other_layout: &Self, other: Row) -> bool {
        let variable = |layout: &Self, row: Row<'_>| layout.fixed_len..layout.end(row, layout.last_ends[0]);
        row.word() == other.word()
            && (self.is_exact
                || row.bytes(WORD..self.key_len) == other.bytes(WORD..self.key_len)
                    && row.bytes(variable(self, row)) == other.bytes(variable(other_layout, other)))
    }
}

pub(crate) struct Rows<'a> {
    bytes: &'a [u8],
    fixed_len: usize,
    last_end: Option<usize>,
}

impl<'a> Rows<'a> {
    /// Appends rows until there are `most`.
    pub fn fill(&mut self, rows: &mut Vec<Row<'a>>, most: usize) {
        if self.last_end.is_some() {
            return rows.extend(self.take(most - rows.len()));
        }
        let (taken, rest) =
            self.bytes.split_at((most - rows.len()).saturating_mul(self.fixed_len).min(self.bytes.len()));
        rows.extend(taken.chunks_exact(self.fixed_len).map(|row| Row(row.as_ptr(), PhantomData)));
        self.bytes = rest;
    }
}

impl<'a> Iterator for Rows<'a> {
    type Item = Row<'a>;

    #[inline]
    fn next(&mut self) -> Option<Row<'a>> {
        let row = Row(self.bytes.as_ptr(), PhantomData);
        // Where the next row begins depends on this one, so the processor cannot look ahead by itself.
        tutti_kernels::prefetch(row.0.wrapping_add(1024));
        self.bytes = self.bytes.get(self.fixed_len..)?;
        self.bytes = &self.bytes[self.last_end.map_or(0, |at| row.read::<u32>(at) as usize)..];
        Some(row)
    }
}
