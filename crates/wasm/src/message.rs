//! Requests and replies, which `js/src/message.js` writes and reads on the other side.
//!
//! A message is a sequence of `u32`s. A list is its length and its items. A string is a list of code
//! points, since an `AudioWorklet` has no `TextDecoder`. A byte array is its length, padding to a
//! multiple of 8 bytes, and its contents. A tensor is its dtype's name, its shape and a byte array.

use pulsenn::{DType, Error, Result, TensorView};

/// The alignment of byte arrays, which is sufficient for every dtype.
const ALIGNMENT: usize = size_of::<u64>();
const U32_BYTES: usize = size_of::<u32>();

/// A tensor within a request.
pub struct BorrowedTensor<'a> {
    dtype: DType,
    shape: Vec<usize>,
    bytes: &'a [u8],
}

impl BorrowedTensor<'_> {
    pub fn view(&self, name: &str) -> Result<TensorView<'_>> {
        TensorView::from_bytes(self.dtype, &self.shape, self.bytes)
            .map_err(|error| Error::Input(format!("input {name:?}: {error}")))
    }
}

pub struct Request<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Request<'a> {
    pub fn new(message: &'a [u64]) -> Self {
        Self { bytes: bytemuck::cast_slice(message), offset: 0 }
    }

    fn read_slice(&mut self, len: usize) -> Result<&'a [u8]> {
        let slice = self.bytes.get(self.offset..).and_then(|rest| rest.get(..len));
        let slice = slice.ok_or_else(|| Error::Input("the request is truncated".into()))?;
        self.offset += len.next_multiple_of(U32_BYTES);
        Ok(slice)
    }

    pub fn read_number(&mut self) -> Result<usize> {
        Ok(bytemuck::pod_read_unaligned::<u32>(self.read_slice(U32_BYTES)?) as usize)
    }

    pub fn read_list<T>(&mut self, read_item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.read_number()?).map(|_| read_item(self)).collect()
    }

    pub fn read_string(&mut self) -> Result<String> {
        let to_char = |code| char::from_u32(code as u32).unwrap_or(char::REPLACEMENT_CHARACTER);
        (0..self.read_number()?).map(|_| self.read_number().map(to_char)).collect()
    }

    /// Reads a list of pairs of a name and a value.
    pub fn read_named<T>(
        &mut self,
        read_value: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<(String, T)>> {
        self.read_list(|request| Ok((request.read_string()?, read_value(request)?)))
    }

    pub fn read_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.read_number()?;
        self.offset = self.offset.next_multiple_of(ALIGNMENT);
        self.read_slice(len)
    }

    pub fn read_tensor(&mut self) -> Result<BorrowedTensor<'a>> {
        let name = self.read_string()?;
        let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == name);
        let dtype =
            dtype.ok_or_else(|| Error::Input(format!("{name:?} is not an element type")))?;
        Ok(BorrowedTensor {
            dtype,
            shape: self.read_list(Self::read_number)?,
            bytes: self.read_bytes()?,
        })
    }
}

#[derive(Default)]
pub struct Reply(pub Vec<u32>);

impl Reply {
    pub fn write_number(&mut self, number: usize) {
        self.0.push(number as u32);
    }

    pub fn write_list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        write_item: impl Fn(&mut Self, T),
    ) {
        let start = self.0.len();
        self.write_number(0);
        for value in items {
            write_item(self, value);
            self.0[start] += 1;
        }
    }

    pub fn write_string(&mut self, text: &str) {
        self.write_list(text.chars(), |reply, character| reply.0.push(character.into()));
    }

    pub fn write_tensors<'a>(&mut self, tensors: impl Iterator<Item = (&'a str, TensorView<'a>)>) {
        self.write_list(tensors, |reply, (name, tensor)| {
            reply.write_string(name);
            reply.write_string(tensor.dtype().name());
            reply.write_list(tensor.shape().iter().copied(), Self::write_number);
            let bytes = tensor.bytes();
            reply.write_number(bytes.len());
            let start = reply.0.len().next_multiple_of(ALIGNMENT / U32_BYTES);
            reply.0.resize(start + bytes.len().div_ceil(U32_BYTES), 0);
            bytemuck::cast_slice_mut(&mut reply.0[start..])[..bytes.len()].copy_from_slice(bytes);
        });
    }
}
