//! A protobuf message as a tree of fields, which preserves field order and unknown fields.

use std::io::{self, Write};

use prost::bytes::Bytes;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint,
    encoded_len_varint, key_len, skip_field,
};
use pulsenn_graph::{Error, Result, ensure};

use super::{MAX_DEPTH, MessageKind};

pub(crate) enum Field {
    Int(i64),
    Bytes(Bytes),
    Message(Message),
    /// A field of any other wire type, including its key.
    Opaque(Bytes),
}

pub(crate) struct Message {
    pub kind: MessageKind,
    pub fields: Vec<(u32, Field)>,
}

impl Message {
    pub fn new(kind: MessageKind) -> Self {
        Self { kind, fields: Vec::new() }
    }

    /// Parses `bytes` as a `ModelProto`.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        Self::parse_nested(MessageKind::Model, bytes, 0)
    }

    fn parse_nested(kind: MessageKind, mut rest: Bytes, depth: usize) -> Result<Self> {
        let to_error =
            |error: prost::DecodeError| Error::invalid(format!("the file is damaged: {error}"));
        ensure!(depth <= MAX_DEPTH, "the file is past the limit of {MAX_DEPTH} nested messages");
        let mut message = Self::new(kind);
        while !rest.is_empty() {
            let start = rest.clone();
            let (tag, wire_type) = decode_key(&mut rest).map_err(to_error)?;
            let field = match wire_type {
                WireType::Varint => Field::Int(decode_varint(&mut rest).map_err(to_error)? as i64),
                WireType::LengthDelimited => {
                    let len = decode_varint(&mut rest).map_err(to_error)?;
                    ensure!(
                        len <= rest.len() as u64,
                        "the file is damaged: a field extends past its message"
                    );
                    let bytes = rest.split_to(len as usize);
                    match kind.find_nested_kind(tag) {
                        Some(inner) => Field::Message(Self::parse_nested(inner, bytes, depth + 1)?),
                        None => Field::Bytes(bytes),
                    }
                }
                _ => {
                    skip_field(wire_type, tag, &mut rest, DecodeContext::default())
                        .map_err(to_error)?;
                    Field::Opaque(start.slice(..start.len() - rest.len()))
                }
            };
            message.fields.push((tag, field));
        }
        Ok(message)
    }

    pub fn with_field(mut self, tag: u32, field: impl Into<Field>) -> Self {
        self.fields.push((tag, field.into()));
        self
    }

    fn get_fields(&self, tag: u32) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(move |field| field.0 == tag).map(|field| &field.1)
    }

    pub fn get_bytes(&self, tag: u32) -> impl Iterator<Item = &Bytes> {
        self.get_fields(tag)
            .filter_map(|field| if let Field::Bytes(x) = field { Some(x) } else { None })
    }

    pub fn get_strings(&self, tag: u32) -> impl Iterator<Item = &str> {
        self.get_bytes(tag).map(|bytes| str::from_utf8(bytes).unwrap_or_default())
    }

    pub fn get_string(&self, tag: u32) -> &str {
        self.get_strings(tag).last().unwrap_or_default()
    }

    /// The repeated integer field `tag`, packed or unpacked.
    pub fn get_ints(&self, tag: u32) -> Vec<i64> {
        let mut ints = Vec::new();
        for field in self.get_fields(tag) {
            match field {
                Field::Int(int) => ints.push(*int),
                Field::Bytes(packed) => {
                    let mut rest = &packed[..];
                    ints.extend(std::iter::from_fn(|| Some(decode_varint(&mut rest).ok()? as i64)));
                }
                _ => {}
            }
        }
        ints
    }

    pub fn get_int(&self, tag: u32) -> i64 {
        self.get_ints(tag).pop().unwrap_or(0)
    }

    pub fn get_messages(&self, tag: u32) -> impl Iterator<Item = &Message> {
        self.get_fields(tag).filter_map(Field::as_message)
    }

    /// Calls `visitor` on each message of `kind`, including `self`, in preorder.
    pub fn visit<'a>(&'a self, kind: MessageKind, visitor: &mut impl FnMut(&'a Message)) {
        if self.kind == kind {
            visitor(self);
        }
        self.fields
            .iter()
            .filter_map(|field| field.1.as_message())
            .for_each(|x| x.visit(kind, visitor));
    }

    /// Like [`visit`](Self::visit), with mutable access.
    pub fn visit_mut(
        &mut self,
        kind: MessageKind,
        visitor: &mut impl FnMut(&mut Message) -> Result<()>,
    ) -> Result<()> {
        if self.kind == kind {
            visitor(self)?;
        }
        self.fields.iter_mut().try_for_each(|(_, field)| match field {
            Field::Message(message) => message.visit_mut(kind, visitor),
            _ => Ok(()),
        })
    }

    pub fn remove(&mut self, tags: &[u32]) {
        self.fields.retain(|field| !tags.contains(&field.0));
    }

    pub fn encoded_len(&self) -> u64 {
        let delimited_len =
            |tag: u32, len: u64| (key_len(tag) + encoded_len_varint(len)) as u64 + len;
        let len = |(tag, field): &(u32, Field)| match field {
            Field::Int(int) => (key_len(*tag) + encoded_len_varint(*int as u64)) as u64,
            Field::Bytes(bytes) => delimited_len(*tag, bytes.len() as u64),
            Field::Message(message) => delimited_len(*tag, message.encoded_len()),
            Field::Opaque(bytes) => bytes.len() as u64,
        };
        self.fields.iter().map(len).sum()
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let write_header = |out: &mut dyn Write, tag: u32, wire_type: WireType, varint: u64| {
            let mut header = Vec::new();
            encode_key(tag, wire_type, &mut header);
            encode_varint(varint, &mut header);
            out.write_all(&header)
        };
        self.fields.iter().try_for_each(|(tag, field)| match field {
            Field::Int(int) => write_header(out, *tag, WireType::Varint, *int as u64),
            Field::Bytes(bytes) => {
                write_header(out, *tag, WireType::LengthDelimited, bytes.len() as u64)?;
                out.write_all(bytes)
            }
            Field::Message(message) => {
                write_header(out, *tag, WireType::LengthDelimited, message.encoded_len())?;
                message.write(out)
            }
            Field::Opaque(bytes) => out.write_all(bytes),
        })
    }
}

impl Field {
    pub fn as_message(&self) -> Option<&Message> {
        if let Field::Message(message) = self { Some(message) } else { None }
    }
}

impl From<i64> for Field {
    fn from(int: i64) -> Self {
        Field::Int(int)
    }
}

impl From<&str> for Field {
    fn from(text: &str) -> Self {
        text.as_bytes().to_vec().into()
    }
}

impl From<Vec<u8>> for Field {
    fn from(bytes: Vec<u8>) -> Self {
        Field::Bytes(bytes.into())
    }
}

impl From<Message> for Field {
    fn from(message: Message) -> Self {
        Field::Message(message)
    }
}
