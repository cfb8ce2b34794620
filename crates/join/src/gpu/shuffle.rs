//! Moves a table's rows between GPUs without joining them.

use std::sync::Arc;

use itertools::Itertools;

use super::frame::Frame;
use super::keyed::Keyed;
use super::partition::{Pass, Split};
use super::{Gpu, GpuTable};
use crate::rows::Layout;
use crate::shuffle::{check_root, layout_for};
use crate::team::{or_abort, together};
use crate::{Result, schemas};

impl Gpu<'_> {
    /// `arrange` puts the rows in the order of their receivers, and says where it is cut.
    fn shuffle(
        &mut self,
        table: Option<&GpuTable>,
        keys: &[&str],
        arrange: impl FnOnce(&Self, Frame, &Layout) -> Result<(Frame, Vec<usize>)>,
    ) -> Result<GpuTable> {
        let comm = self.links.comm;
        let schema = schemas::agree(comm, table.map(|table| &*table.schema), "the table")?;
        let keys: Vec<_> = keys.iter().map(|key| schemas::find(&schema, key, "the table")).try_collect()?;
        let (layout, sources) = layout_for(&schema, &keys)?;
        let own = table
            .map_or_else(|| Frame::empty(&self.card, &layout), |table| table.frame_for(&self.card, &layout));
        let moved = arrange(self, together(comm, own)?, &layout).and_then(|(rows, cuts)| {
            let flight = self.links.send(&self.card, &rows, Some(&cuts))?;
            self.links.land(&self.card, flight)
        });
        let Frame { len, columns } = or_abort(comm, moved)?;
        let columns = sources.iter().filter_map(|[field, _]| Some(columns[(*field)?].clone())).collect();
        Ok(GpuTable { schema, frame: Frame { len, columns }, workshop: Arc::clone(&self.card) })
    }

    /// [`shuffle_on`](crate::shuffle_on) between the GPUs. It picks other ranks for a key than on CPUs.
    pub fn shuffle_on(&mut self, table: &GpuTable, keys: &[&str]) -> Result<GpuTable> {
        self.shuffle(Some(table), keys, |Self { card, links, .. }, frame, layout| {
            let rows = Keyed::new(card, frame, layout, false)?;
            let pass = Pass { fanout: links.comm.size(), ..Pass::default() };
            let Split { words, values, bins, .. } = rows.lanes().split(card, pass)?;
            Ok((rows.rows(card, &words, &values)?, bins.iter().map(|bin| bin.start).collect()))
        })
    }

    /// [`distribute`](crate::distribute) between the GPUs.
    pub fn distribute(&mut self, whole: Option<&GpuTable>) -> Result<GpuTable> {
        self.shuffle(whole, &[], |gpu, frame, _| {
            let ranks = gpu.links.comm.size();
            let cuts = (0..=ranks).map(|rank| frame.len * rank / ranks).collect();
            Ok((frame, cuts))
        })
    }

    /// [`collect`](crate::collect) between the GPUs.
    pub fn collect(&mut self, share: &GpuTable, root: usize) -> Result<GpuTable> {
        check_root(self.links.comm, root)?;
        self.shuffle(Some(share), &[], |gpu, frame, _| {
            let cuts =
                (0..=gpu.links.comm.size()).map(|rank| if rank > root { frame.len } else { 0 }).collect();
            Ok((frame, cuts))
        })
    }
}
