//! Rows whose keys have been made into words. Only words and *values* are sorted and joined. A value is the row's
//! number, or its whole payload if that fits, which saves gathering it from all over the memory.

use arrow_schema::DataType;
use itertools::Itertools;
use tutti_cuda::workshop::Memory;

use super::frame::{Column, Frame, Shape, WORD, take_fixed};
use super::kernels::{Card, Kernel, address};
use super::partition::Lanes;
use crate::Result;
use crate::rows::{Layout, Role, Slot};

pub(super) struct Keyed<'a> {
    /// It has a column for each of the layout's slots.
    pub frame: Frame,
    pub layout: &'a Layout,
    pub words: Memory,
    /// A byte for each row, which is 0 if a null keeps it from matching.
    pub can_match: Option<Memory>,
    /// The descriptions of the keys, for the kernels.
    pub keys: Memory,
    payloads: Option<Memory>,
}

/// The kernels' `Field`.
fn describe(layout: &Layout, slot: &Slot, column: &Column) -> [u64; 7] {
    let is_key = slot.request.role != Role::Payload;
    let infinity = match slot.request.data_type {
        DataType::Float16 if is_key => tutti_ccl::f16::INFINITY.to_bits().into(),
        DataType::Float32 if is_key => f32::INFINITY.to_bits().into(),
        DataType::Float64 if is_key => f64::INFINITY.to_bits(),
        _ => 0,
    };
    [
        column.values.address(),
        address(column.offsets()),
        address(&column.valid),
        slot.codec.width().unwrap_or(0) as u64,
        (slot.at % WORD) as u64,
        infinity,
        (column.valid.is_some() && layout.must_be_valid(slot)).into(),
    ]
}

impl<'a> Keyed<'a> {
    /// With `is_numbered`, the values are the rows' numbers in any case.
    pub fn new(card: &Card, frame: Frame, layout: &'a Layout, is_numbered: bool) -> Result<Self> {
        let fields = layout
            .slots
            .iter()
            .zip(&frame.columns)
            .map(|(slot, column)| describe(layout, slot, column))
            .collect_vec();
        let (key_count, all) = (layout.keys().len(), card.upload(&[fields.as_flattened()])?);
        let is_blocking = fields.iter().any(|&[.., must_be_valid]| must_be_valid == 1);
        let can_match = is_blocking.then(|| card.alloc(frame.len)).transpose()?;
        let make = |range: std::ops::Range<usize>, can_match: &Option<Memory>| -> Result<Memory> {
            // One column of plain words is used as it is.
            if let [[_, _, 0, 8, _, 0, _]] = fields[range.clone()] {
                return Ok(frame.columns[range.start].values.clone());
            }
            let (own, words) =
                (all.slice(range.clone(), size_of_val(&fields[0])), card.alloc(frame.len * WORD)?);
            let job = [
                own.address(),
                range.len() as u64,
                layout.is_exact.into(),
                frame.len as u64,
                words.address(),
                address(can_match),
            ];
            // SAFETY: the fields are columns of the frame, and the outputs have as many rows.
            unsafe { card.run(Kernel::MakeWords, frame.len, &job) }.map(|()| words)
        };
        let payload_len: Option<usize> =
            layout.slots[key_count..].iter().map(|slot| slot.codec.width()).sum();
        let fits = layout.is_exact
            && payload_len.is_some_and(|len| len <= WORD)
            && frame.columns.iter().all(|column| column.valid.is_none());
        let words = make(0..key_count, &can_match)?;
        let payloads = (fits && !is_numbered).then(|| make(key_count..fields.len(), &None)).transpose()?;
        Ok(Self { frame, layout, words, can_match, keys: all, payloads })
    }

    pub fn lanes(&self) -> Lanes {
        Lanes { len: self.frame.len, words: Some(self.words.clone()), values: self.payloads.clone() }
    }

    /// A field of the rows that have these words and values.
    pub fn column(&self, card: &Card, field: usize, words: &Memory, values: &Memory) -> Result<Column> {
        let (slot, column) = (&self.layout.slots[field], &self.frame.columns[field]);
        let lane = match slot.request.role {
            Role::Payload => self.payloads.as_ref().map(|_| values),
            _ => Some(words).filter(|_| self.layout.is_exact && column.valid.is_none()),
        };
        match (lane, &column.shape) {
            (Some(lane), Shape::Fixed(WORD)) => Ok(Column::fixed(lane.clone(), WORD)),
            (Some(lane), &Shape::Fixed(width)) => {
                let first = lane.slice((slot.at % WORD).min(lane.bytes())..lane.bytes(), 1);
                Ok(Column::fixed(take_fixed(card, &first, (width, WORD), None, lane.bytes() / WORD)?, width))
            }
            _ => column.take(card, values),
        }
    }

    /// All fields of those rows.
    pub fn rows(&self, card: &Card, words: &Memory, values: &Memory) -> Result<Frame> {
        let columns = (0..self.layout.slots.len())
            .map(|field| self.column(card, field, words, values))
            .try_collect()?;
        Ok(Frame { len: words.bytes() / WORD, columns })
    }

    /// A byte for each row, which is 1 if it can match and has none of some sorted words. `None` if all would be 1.
    pub fn ordinary(&self, card: &Card, hot: &[u64]) -> Result<Option<Memory>> {
        if hot.is_empty() {
            return Ok(self.can_match.clone());
        }
        let (list, flags) = (card.upload(&[hot])?, card.alloc(self.frame.len)?);
        let job = [
            self.words.address(),
            address(&self.can_match),
            list.address(),
            hot.len() as u64,
            self.frame.len as u64,
            flags.address(),
        ];
        // SAFETY: the list is not empty, and the other arrays have an element for each row.
        unsafe { card.run(Kernel::FlagOrdinary, self.frame.len, &job) }.map(|()| Some(flags))
    }
}
