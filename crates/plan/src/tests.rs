//! Views against a list of every element's address, and the arena against overlaps.

use fastrand::Rng;

use super::*;

fn addresses(view: &View) -> Vec<Address> {
    view.starts(&(0..view.shape.len()).collect::<Vec<_>>())
}

fn dense(buffer: u32, shape: &[usize], rng: &mut Rng) -> View {
    let mut order: Vec<_> = (0..shape.len()).collect();
    rng.shuffle(&mut order);
    View::dense(Buffer(buffer), shape, &order, 1)
}

fn scrambled(rng: &mut Rng) -> View {
    let mut view = dense(1, &[rng.usize(1..5), rng.usize(1..7), rng.usize(1..5)], rng);
    for buffer in 2..rng.u32(2..6) {
        let axis = rng.usize(0..3);
        let len = view.shape[axis];
        view = match rng.u8(0..3) {
            0 => view.pick(
                axis,
                (0..rng.usize(1..7)).map(|_| Some(rng.usize(0..=len)).filter(|&at| at < len)),
            ),
            1 => View::concat(&[view.clone(), dense(buffer, &view.shape, rng)], axis),
            _ => View::concat(&[view.at(axis, len - 1), view], axis),
        };
    }
    view
}

#[test]
fn a_reshape_keeps_every_address() {
    let (mut rng, mut done) = (Rng::with_seed(1), 0);
    for _ in 0..2000 {
        let view = scrambled(&mut rng);
        let (mut shape, mut rest) = (Vec::new(), view.count());
        while rest > 1 {
            let size = Some(rng.usize(1..=rest)).filter(|size| rest % size == 0);
            rest /= size.unwrap_or(1);
            shape.extend(size);
        }
        if let Some(reshaped) = view.reshape(&shape) {
            assert_eq!(addresses(&reshaped), addresses(&view));
            assert_eq!(reshaped.is_covered(), view.is_covered());
            done += 1;
        }
    }
    assert!(done > 1800);
}

#[test]
fn runs_copy_every_element_to_its_place() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..2000 {
        let view = scrambled(&mut rng);
        let target = dense(9, &view.shape, &mut rng);
        let mut copied = vec![None; view.count()];
        for run in view.copy_to(&target.pieces[0]) {
            let pairs = run.axes.iter().fold(vec![(run.from, run.to)], |pairs, axis| {
                let along = |(from, to): (Address, Address)| {
                    (0..axis.len as i64)
                        .map(move |i| (from.plus(i * axis.from), to.plus(i * axis.to)))
                };
                pairs.into_iter().flat_map(along).collect()
            });
            pairs.into_iter().for_each(|(from, to)| copied[to.offset as usize] = Some(from));
        }
        for (from, to) in addresses(&view).into_iter().zip(addresses(&target)) {
            assert_eq!(copied[to.offset as usize], Some(from));
        }
    }
}

#[test]
fn buffers_that_live_together_never_overlap() {
    let mut rng = Rng::with_seed(3);
    let lifetime =
        |first| Lifetime { size: rng.usize(1..50), first, last: first + rng.usize(0..6) };
    let buffers: Vec<_> = (0..300).map(lifetime).collect();
    let (offsets, total) = place(&buffers);
    for (i, a) in buffers.iter().enumerate() {
        for (j, b) in buffers.iter().enumerate().skip(i + 1).filter(|(_, b)| b.first <= a.last) {
            assert!(offsets[i] + a.size <= offsets[j] || offsets[j] + b.size <= offsets[i]);
        }
    }
    assert!(total < 500, "memory is reused");
}
