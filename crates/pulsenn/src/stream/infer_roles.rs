//! Infers how a model streams when the caller gives neither axes nor states.

use pulsenn_graph::{Bindings, Type};

use super::derived::validate_streamable;
use super::request::{Request, Role};
use super::stateful::StatefulPrograms;
use crate::{Error, Model, Port, Result, Size, Tensor};

/// The words by which exporters distinguish the input of a state from its output.
const DIRECTION_WORDS: [&str; 12] = [
    "in", "out", "input", "output", "past", "present", "prev", "next", "old", "new", "init", "last",
];

pub(super) struct Inference {
    pub roles: Vec<Role>,
    /// The arguments that would make a whole-sequence model with state ports a stateful stream.
    pub stateful_call: Option<String>,
}

/// An input and an output that may be one state.
#[derive(Clone, Copy)]
struct StatePair {
    input: usize,
    output: usize,
}

/// Assigns the `roles` that are still [`Role::PerCall`]. Inputs that pair with outputs by name are
/// states, if those carry all that one call passes to the next. Otherwise each input streams along
/// its time axis.
///
/// # Errors
/// [`Error::Input`] with a call that works if the ports are ambiguous, or the reason that none does.
pub(super) fn infer_roles(
    model: &Model,
    mut roles: Vec<Role>,
    dims: &Bindings,
) -> Result<Inference> {
    let (inputs, outputs) = (model.inputs(), model.outputs());
    let unassigned: Vec<_> = (0..inputs.len()).filter(|&i| roles[i] == Role::PerCall).collect();
    if unassigned.is_empty() {
        return Err(Error::Input("every input is a constant, so there is nothing to push".into()));
    }
    let named_pairs =
        find_pairs(model, &unassigned, |input, output| has_same_stem(&input.name, &output.name));
    let mut shape_pairs = find_pairs(model, &unassigned, |_, _| true);
    let find_named = |input: usize| named_pairs.iter().find(|pair| pair.input == input);
    // An input that pairs only by shape may be a state, which must not silently be pushed.
    let is_ambiguous = shape_pairs.iter().any(|pair| {
        let mut sizes = get_shape(&inputs[pair.input]).iter();
        sizes.any(|size| matches!(size, Size::Fixed(2..))) && find_named(pair.input).is_none()
    });
    let mut stateful_call = None;
    if (1..outputs.len()).contains(&named_pairs.len()) && !is_ambiguous {
        let stateful_roles = add_states(&roles, &named_pairs);
        if !get_programs(model, &stateful_roles, dims)?.is_whole_sequence_model(&model.0) {
            return Ok(Inference { roles: stateful_roles, stateful_call });
        }
        named_pairs.iter().for_each(|pair| roles[pair.input] = Role::ZeroState);
        stateful_call = Some(format_state_call(model, &named_pairs));
    }
    let is_pushed = |&index: &usize| roles[index] == Role::PerCall;
    let pushed = unassigned.iter().copied().filter(is_pushed);
    let axes = pushed.map(|index| Some((index, find_time_axis(&inputs[index])?)));
    if let Some(axes) = axes.collect::<Option<Vec<_>>>() {
        axes.into_iter().for_each(|(index, axis)| roles[index] = Role::Streamed(axis));
        return Ok(Inference { roles, stateful_call });
    }

    unassigned.iter().for_each(|&index| roles[index] = Role::PerCall);
    shape_pairs.iter_mut().for_each(|pair| *pair = *find_named(pair.input).unwrap_or(pair));
    let call = suggest_call(model, &roles, dims, &shape_pairs)?;
    Err(Error::Input(format!(
        "the model's ports are ambiguous about how it streams; specify it, as in stream({call})"
    )))
}

/// Pairs each of the `unassigned` inputs after the first, which is the signal, with a distinct output
/// of its type for which `is_related` holds.
fn find_pairs(
    model: &Model,
    unassigned: &[usize],
    is_related: fn(&Port, &Port) -> bool,
) -> Vec<StatePair> {
    let (inputs, outputs) = (model.inputs(), model.outputs());
    let signal = &inputs[unassigned[0]];
    let length = find_time_axis(signal).map(|axis| &get_shape(signal)[axis]);
    let mut pairs = Vec::<StatePair>::new();
    for &input in &unassigned[1..] {
        let port = &inputs[input];
        let is_match = |&output: &usize| {
            pairs.iter().all(|pair| pair.output != output)
                && has_compatible_type(port, &outputs[output])
                && is_related(port, &outputs[output])
        };
        if length.is_none_or(|length| !get_shape(port).contains(length))
            && let Some(output) = (0..outputs.len()).find(is_match)
        {
            pairs.push(StatePair { input, output });
        }
    }
    pairs
}

fn add_states(roles: &[Role], pairs: &[StatePair]) -> Vec<Role> {
    let mut roles = roles.to_vec();
    pairs.iter().for_each(|pair| roles[pair.input] = Role::State(pair.output));
    roles
}

fn get_programs(
    model: &Model,
    roles: &[Role],
    dims: &Bindings,
) -> Result<std::sync::Arc<StatefulPrograms>> {
    StatefulPrograms::get(&model.0, Request::new(&model.0, roles.to_vec(), dims.clone())?)
}

fn format_dict(entries: impl Iterator<Item = String>) -> String {
    format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
}

fn format_state_call(model: &Model, pairs: &[StatePair]) -> String {
    let format_pair = |pair: &StatePair| {
        format!("{:?}: {:?}", model.inputs()[pair.input].name, model.outputs()[pair.output].name)
    };
    format!("state={}", format_dict(pairs.iter().map(format_pair)))
}

/// The arguments of a `stream` call that has been found to work, with `pairs` as states or else with
/// time axes.
fn suggest_call(
    model: &Model,
    roles: &[Role],
    dims: &Bindings,
    pairs: &[StatePair],
) -> Result<String> {
    let mut pairs = pairs.to_vec();
    if !pairs.is_empty() {
        let programs = get_programs(model, &add_states(roles, &pairs), dims)?;
        pairs.retain(|pair| programs.can_feed_back(&model.0, pair.input, pair.output));
    }
    if !(1..model.outputs().len()).contains(&pairs.len()) {
        return suggest_axes(model, roles, dims);
    }
    let programs = get_programs(model, &add_states(roles, &pairs), dims)?;
    match programs.is_whole_sequence_model(&model.0) {
        true => suggest_axes(model, roles, dims),
        false => Ok(format_state_call(model, &pairs)),
    }
}

/// The arguments that stream the first input with a symbolic length along an axis that analysis
/// accepts, and likewise the others where they have a time axis. The rest become constants.
fn suggest_axes(model: &Model, roles: &[Role], dims: &Bindings) -> Result<String> {
    let inputs = model.inputs();
    let unassigned: Vec<_> = (0..inputs.len()).filter(|&i| roles[i] == Role::PerCall).collect();
    let mut refusal = None;
    let signal =
        unassigned.iter().find(|&&index| iter_length_axes(&inputs[index]).next().is_some());
    let Some(&signal) = signal else {
        return Err(make_fixed_axis_error(&inputs[unassigned[0]], None));
    };
    for signal_axis in iter_length_axes(&inputs[signal]).rev() {
        let (mut roles, mut axes, mut constants) = (roles.to_vec(), Vec::new(), Vec::new());
        for &index in &unassigned {
            let (port, name) = (&inputs[index], &inputs[index].name);
            if let Some(axis) =
                if index == signal { Some(signal_axis) } else { find_time_axis(port) }
            {
                roles[index] = Role::Streamed(axis);
                axes.push(format!("{name:?}: {axis}"));
            } else {
                roles[index] = Role::Constant(make_placeholder(port, dims)?);
                constants.push(format!("{name:?}: ..."));
            }
        }
        let request = Request::new(&model.0, roles, dims.clone());
        // Any other error may come from a placeholder's value.
        if let Err(error @ Error::NotStreamable(_)) =
            request.and_then(|request| validate_streamable(&model.0, &request))
        {
            refusal.get_or_insert(error);
            continue;
        }
        let axes = format!("axes={}", format_dict(axes.into_iter()));
        return Ok(match constants.is_empty() {
            true => axes,
            false => format!("{axes}, constants={}", format_dict(constants.into_iter())),
        });
    }
    Err(refusal.unwrap_or_else(|| make_fixed_axis_error(&inputs[signal], None)))
}

/// Ones for `port`, with size 1 for the names that `dims` lacks. Zeros would fold away their readers.
fn make_placeholder(port: &Port, dims: &Bindings) -> Result<Tensor> {
    let shape: Vec<_> =
        get_shape(port).iter().map(|size| size.resolve(dims).unwrap_or(1)).collect();
    Type::new(port.dtype, shape.iter().copied()).validate()?;
    Ok(Tensor::from_f64s(port.dtype, &shape, std::iter::repeat(1.0)))
}

/// The error for an input whose time axis, or every axis, has a fixed size.
pub(super) fn make_fixed_axis_error(port: &Port, axis: Option<usize>) -> Error {
    let every_axis = match get_shape(port).iter().any(|size| matches!(size, Size::Named(_))) {
        true => "every axis but the batch",
        false => "every axis",
    };
    let subject = axis.map_or(every_axis.into(), |axis| format!("axis {axis}"));
    Error::NotStreamable(format!(
        "{subject} of input {:?}, {port}, is fixed. Export the model again with a dynamic time axis \
         (dynamic_shapes or dynamic_axes in PyTorch), or name its state if it is a stateful model",
        port.name
    ))
}

fn get_shape(port: &Port) -> &[Size] {
    port.shape.as_deref().unwrap_or_default()
}

/// The symbolic axes of `port` whose names do not say that they are a batch.
pub(super) fn iter_length_axes(port: &Port) -> impl DoubleEndedIterator<Item = usize> {
    get_shape(port).iter().enumerate().filter_map(|(axis, size)| match size {
        Size::Named(name) if !name.to_lowercase().contains("batch") => Some(axis),
        _ => None,
    })
}

/// The one symbolic axis of `port` that is not a batch, if there is exactly one.
pub(crate) fn find_time_axis(port: &Port) -> Option<usize> {
    match iter_length_axes(port).collect::<Vec<_>>()[..] {
        [0] if matches!(&get_shape(port)[0], Size::Named(name) if name == "N" || name == "B") => {
            None
        }
        [axis] | [0, axis] => Some(axis),
        _ => None,
    }
}

/// Whether the declared types permit `output` as a value of `input`.
fn has_compatible_type(input: &Port, output: &Port) -> bool {
    let is_compatible = |sizes| !matches!(sizes, (&Size::Fixed(a), &Size::Fixed(b)) if a != b);
    let (input_shape, output_shape) = (get_shape(input), get_shape(output));
    let has_compatible_shape = input_shape.len() == output_shape.len()
        && input_shape.iter().zip(output_shape).all(is_compatible);
    input.dtype == output.dtype && (has_compatible_shape || output.shape.is_none())
}

/// Whether two names differ only in their direction, as `h0` and `hn` or `past.0.key` and
/// `present.0.key` do.
fn has_same_stem(input_name: &str, output_name: &str) -> bool {
    let get_stem = |name: &str| -> String {
        let name = name.to_lowercase().replace("past_key_values", "past");
        name.split(['_', '.', '/', '-']).filter(|word| !DIRECTION_WORDS.contains(word)).collect()
    };
    let (input_stem, output_stem) = (get_stem(input_name), get_stem(output_name));
    let without_zero = input_stem.strip_suffix('0').unwrap_or(&input_stem);
    !input_stem.is_empty()
        && (input_stem == output_stem || output_stem.strip_suffix('n') == Some(without_zero))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_names_pair_by_stem() {
        let pairs = [
            ("h_in", "h_out"),
            ("cache_in_0", "cache_out_0"),
            ("conv_cache", "conv_cache_out"),
            ("state", "stateN"),
            ("c0", "cn"),
            ("past_key_values.3.key", "present.3.key"),
        ];
        for (input_index, (input, _)) in pairs.iter().enumerate() {
            for (output_index, (_, output)) in pairs.iter().enumerate() {
                let expected = input_index == output_index;
                assert_eq!(has_same_stem(input, output), expected, "{input} and {output}");
            }
        }
        assert!(!has_same_stem("input", "output"));
    }
}
